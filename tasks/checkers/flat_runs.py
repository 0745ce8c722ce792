"""Run a .tflite or .circle model in another runtime, and find the operators that it fails on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.dequantized import with_float_ends
from calispan.tasks.backends.litert.single_operators import run_alone, single_operators
from calispan.tasks.checkers import programs
from calispan.tasks.checkers.apart import Called, call_apart
from calispan.tasks.checkers.verdict import COMPILED, RUN, Fault, Verdict
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.schemes.scheme import ACTIVATIONS

Samples = Sequence[Sequence[NDArray[Any]]]
Program = Callable[[bytes, Samples], Samples]
"""Runs a model's file on samples in the types that it stores."""
_MOST_STEPS_OFF, _MOST_SHARE_OFF = 2, 0.01


def run_in(by: str, program: Program, files: ModelFiles, samples: Samples) -> tuple[Verdict, str]:
    """Also gives what the runtime printed."""
    given, made = _ends(files.content)
    fed = samples if not files.model.entry else []  # They only enter by the first subgraph.
    (ran,) = _run(program, [(files.content, [list(map(_stored, x, given)) for x in fed])])
    if ran.result is None:
        faults = list(failing_operators(program, files)) or [Fault("", "", ran.last_words)]
        return Verdict(RUN, by, faults), ran.printed
    if not fed:
        said = "It runs only a model's first subgraph, so this signature was loaded and not run."
        return Verdict(COMPILED, by, figures=said), ran.printed
    return Verdict(RUN, by, outputs=[list(map(_real, x, made)) for x in ran.result]), ran.printed


def failing_operators(program: Program, files: ModelFiles) -> Iterator[Fault]:
    """Those that it cannot run alone, or whose results are not LiteRT's."""
    singles = list(single_operators(files))
    results = _run(program, [(single.content, [single.inputs]) for single in singles])
    for single, ran in zip(singles, results, strict=True):
        if ran.result is None:
            yield Fault(single.name, single.op_type, "it has no such kernel")
            continue
        with suppress(RuntimeError, ValueError):
            found = map(_stored, ran.result[0], _ends(single.content)[1])
            if not all(map(_is_close, run_alone(single)[0], found)):
                yield Fault(single.name, single.op_type, "its kernel gives wrong values")


def _run(program: Program, calls: list[tuple[bytes, Samples]]) -> list[Called]:
    """Inputs are as the model stores them. Outputs may be floats instead."""
    for place, (content, samples) in enumerate(calls if program is programs.onert else ()):
        given, _ = _ends(content)
        calls[place] = with_float_ends(content), [list(map(_real, x, given)) for x in samples]
    return call_apart(program, calls)


def _ends(content: bytes) -> tuple[list[Any], list[Any]]:
    graph = flatbuffer.parse(content, "the model").subgraphs[0]
    return [graph.tensors[x] for x in graph.inputs], [graph.tensors[x] for x in graph.outputs]


def _stored(values: NDArray[Any], tensor: Any) -> NDArray[Any]:
    grid = flatbuffer.grid_of(tensor) if values.dtype.kind == "f" else None
    return ACTIVATIONS[grid.dtype].quantize(values, *grid[1:]) if grid else values


def _real(values: NDArray[Any], tensor: Any) -> NDArray[Any]:
    grid = flatbuffer.grid_of(tensor) if values.dtype.kind != "f" else None
    return (
        np.asarray((values.astype(np.float32) - grid.zero_point) * grid.scale) if grid else values
    )


def _is_close(wanted: NDArray[Any], found: NDArray[Any]) -> bool:
    allowed = _MOST_SHARE_OFF * np.ptp(wanted.astype(float)) + _MOST_STEPS_OFF * (
        wanted.dtype.kind != "f"
    )
    return wanted.size == found.size and np.allclose(
        wanted.ravel(), found.ravel(), 1e-3, allowed, True
    )
