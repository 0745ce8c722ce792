"""Export a PyTorch module, and refuse a file that does not give what the module gives."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from calispan.tasks.backends import open_session, read_model_file, with_content
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.frontends import converters
from calispan.tasks.support.errors import CalispanError, listing, log

Batch = Sequence[NDArray[Any]]
_MOST_ERROR, _MOST_DIFFERENT = 2e-3, 0.01  # 54 dB is far above what int8 leaves.
_MOST_CHECKS = 6


class Call(torch.nn.Module):  # type: ignore[misc]
    """A module as a function of named tensors, whose results are a flat list of tensors."""

    def __init__(
        self, module: Any, names: Sequence[str], by_name: bool, dropped: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.m, self.names, self._by_name, self._dropped = module, names, by_name, dropped
        self.training = False

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(self.named_outputs(*inputs).values())

    def named_outputs(self, *inputs: Any) -> dict[str, Any]:
        named = dict(zip(self.names, inputs, strict=True))
        found = dict(_tensors(self.m(**named) if self._by_name else self.m(*inputs), ""))
        kept = ((x or "output", y) for x, y in found.items() if x not in self._dropped)
        return {f"{x}_out" if x in self.names else x: y for x, y in kept}

    def run(self, batch: Batch) -> dict[str, NDArray[Any]]:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            found = self.named_outputs(*map(as_tensor, batch))
        return {name: tensor.numpy().copy() for name, tensor in found.items()}


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _tensors(each, f"{name}_{key}" if name else str(key))
    elif isinstance(value, tuple | list):
        keys = getattr(value, "_fields", None)
        for place, each in enumerate(value):
            yield from _tensors(each, keys[place] if keys else f"{name or 'output'}_{place}")
    elif is_dataclass(value):
        yield from _tensors({x.name: getattr(value, x.name) for x in fields(value)}, name)


def as_tensor(values: NDArray[Any]) -> Any:
    """In PyTorch's usual float type, where NumPy has its own."""
    return torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None)


def for_inference(module: Any) -> Any:
    """A copy on the CPU, in float32 and in eval mode. It shares the weights where it can."""
    held = (x for each in module.modules() for x in vars(each).values() if torch.is_tensor(x))
    memo = {id(x): x.detach().cpu().clone() for x in held}
    memo |= {id(x): torch.nn.Parameter(x.detach().cpu(), False) for x in module.parameters()}
    return copy.deepcopy(getattr(module, "_orig_mod", module), memo).cpu().float().eval()


def export(
    call: Call,
    batches: Sequence[Batch],
    label: str,
    path: Path,
    axis_names: Mapping[str, Mapping[int, str]] | None = None,
    has_batch_axis: bool = True,
) -> None:
    """In ONNX, the batch axis stays free, and so does any axis in which the `batches` differ."""
    by_shape = {tuple(x.shape for x in batch): batch for batch in batches}
    checks = sorted(by_shape.values(), key=lambda batch: -sum(x.size for x in batch))
    checks, example = _spread(checks), checks[0]
    if path.suffix != ".onnx":
        example = _rows(example, 1) if has_batch_axis else example
        checks = [_rows(x, 1) if has_batch_axis else x for x in batches[:_MOST_CHECKS]]
        if len({tuple(x.shape for x in batch) for batch in checks}) > 1:
            raise CalispanError(
                f"{label}: a {path.suffix} file has fixed shapes, but the samples differ in "
                "theirs. Pad or resize them, or write an .onnx file."
            )
    free = _free_axes(call.names, checks, axis_names or {}, has_batch_axis)
    if path.suffix == ".onnx" and has_batch_axis:
        # An axis of length 1 would be taken for one that always has that length.
        example, checks = _rows(example, 2), [*checks, _rows(checks[-1], 1), _rows(checks[-1], 3)]
    log.info(f"Exporting {label} to {path.suffix}, with {listing(call.names, 4)} as its input.")
    with failure_named(label, "cannot be exported"):
        outputs, given = list(call.run(example)), tuple(map(as_tensor, example))
        if not outputs:
            raise ValueError("it returns no tensor")
        converters.convert(call, given, list(call.names), outputs, free, path)
    check(call, [*checks, *batches[:2]] if path.suffix == ".onnx" else checks, label, path)


def check(call: Call, batches: Sequence[Batch], label: str, path: Path) -> None:
    session = open_session(with_content(read_model_file(path)), Probes())
    for batch in batches:
        with failure_named(label, "fails in PyTorch"):
            wanted = call.run(batch)
        try:
            session.run([as_tensor(x).numpy() for x in batch])
            pairs = zip(wanted.items(), session.outputs(), strict=True)
            fault = next((f"{x} differs" for (x, y), z in pairs if not is_close(y, z)), "")
        except (RuntimeError, ValueError) as error:
            fault = f"it fails ({_first_line(error)})"
        if fault:
            raise CalispanError(
                f"{label}: its export does not do what PyTorch does. For inputs of "
                f"{', '.join(str(x.shape) for x in batch)}, {fault}. Look in forward for random "
                "numbers, for state, and for Python code that depends on a tensor's size."
            )


def is_close(wanted: NDArray[Any], found: NDArray[Any]) -> bool:
    if wanted.shape != found.shape:
        return False
    if wanted.dtype.kind != "f":
        return bool(np.count_nonzero(wanted != found) <= _MOST_DIFFERENT * wanted.size)
    finite = np.isfinite(wanted)
    error, size = (np.linalg.norm(x[finite].astype(float)) for x in (wanted - found, wanted))
    return bool(error <= _MOST_ERROR * size + 1e-6)


@contextmanager
def failure_named(label: str, failure: str) -> Iterator[None]:
    """Exporters print, log and warn at length, and raise all kinds."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    except (MemoryError, CalispanError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise CalispanError(
            f"{label}: {failure} ({type(cause).__name__}: {_first_line(cause)}). Make forward work "
            "with torch.export.export, with no branch on a tensor's values. Or export it yourself, "
            "and give the file."
        ) from error
    finally:
        logging.disable(level)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


def _free_axes(
    names: Sequence[str],
    batches: Sequence[Batch],
    known: Mapping[str, Mapping[int, str]],
    has_batch_axis: bool,
) -> list[dict[int, str]]:
    """Axes whose lengths are the same in every batch share their name."""
    found, by_lengths = [], dict[tuple[int, ...], str]()
    for name, *arrays in zip(names, *batches, strict=True):
        axes = {0: "batch"} if has_batch_axis and arrays[0].ndim else {}
        for axis, lengths in enumerate(zip(*(x.shape for x in arrays), strict=True)):
            if len(set(lengths)) > 1 and axis not in axes:
                own = known.get(name, {}).get(axis, f"{name}_{axis}")
                axes[axis] = own if own in axes.values() else by_lengths.setdefault(lengths, own)
        found.append(axes)
    return found


def _rows(batch: Batch, count: int) -> Batch:
    return [x[np.arange(count) % len(x)] if x.ndim else x for x in batch]


def _spread(batches: Sequence[Batch]) -> list[Batch]:
    places = np.linspace(0, len(batches) - 1, min(len(batches), _MOST_CHECKS)).astype(int)
    return [batches[place] for place in places]
