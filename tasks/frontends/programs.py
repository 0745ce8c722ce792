"""An ExportedProgram, in memory or as a .pt2 file."""

import inspect
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calispan.tasks.frontends import converters, exports, pytorch
from calispan.tasks.frontends.pt2_archive import without_code
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, log


def from_file(path: Path, to: str) -> Model:
    def write(target: Path) -> None:
        archive = without_code(path)
        with pytorch.failure_named(str(path), "cannot be loaded"):
            program = torch.export.load(archive)
        _export(program, str(path), target)

    return exports.cached(str(path), f"model.{to}", [path.absolute()], write)


def from_program(program: Any, to: str) -> Model:
    label = "the ExportedProgram"
    return exports.for_this_process(label, to, partial(_export, program, label))


def _export(program: Any, label: str, path: Path) -> None:
    """Its own free axes stay free. If it has none, its batch axis is freed where that holds."""
    positional, named = program.example_inputs or ((), {})
    given = [*positional, *named.values()]
    if not given or not all(map(torch.is_tensor, given)):
        raise CalispanError(
            f"{label}: its example inputs are missing, or are not all plain tensors. Export it "
            "again with tensors as its only arguments."
        )
    if any(x.is_floating_point() and x.dtype != torch.float32 for x in given):
        raise CalispanError(f"{label}: its inputs are not float32. Export model.float() instead.")
    if any(map(_is_training, program.graph.nodes)):
        raise CalispanError(
            f"{label}: was exported in training mode, so its dropout or batch norm would not be "
            "that of inference. Export model.eval() instead."
        )
    with pytorch.failure_named(label, "cannot be run"):
        module = program.module(check_guards=False)
        module.validate_inputs = False
    names = [*list(inspect.signature(module.forward).parameters)[: len(positional)], *named]
    call = pytorch.Call(_by_place(module, len(positional), list(named)), names, by_name=False)
    example = [x.detach().cpu().numpy() for x in given]
    batches = [example, *(_resized(program, example, more) for more in (0, 3))]
    if len({tuple(x.shape for x in batch) for batch in batches}) > 1 and path.suffix == ".onnx":
        with pytorch.failure_named(label, "cannot be exported"):
            outputs = list(call.run(example))
            converters.to_onnx(program, (), path, input_names=names, output_names=outputs)
        pytorch.check(call, batches, label, path)
        return
    if _rows_are_apart(call, *batches[:2]):
        with suppress(CalispanError):
            pytorch.export(call, batches[:2], label, path)
            return
    if path.suffix == ".onnx":
        log.info(f"{label} works only with the batch size that it was exported with.")
    pytorch.export(call, batches[:2], label, path, has_batch_axis=False)


def _is_training(node: Any) -> bool:
    """A batch norm that keeps no statistics is the same in both modes."""
    schema = getattr(node.target, "_schema", None)
    given = dict(zip((x.name for x in schema.arguments), node.args, strict=False)) if schema else {}
    drops = given.get("train") and (given.get("p") or given.get("dropout"))
    return bool(drops or (given.get("training") and given.get("running_mean") is not None))


def _rows_are_apart(call: pytorch.Call, first: pytorch.Batch, second: pytorch.Batch) -> bool:
    """Whether two batches give together what they give alone. Its graph may hold their size."""
    with suppress(CalispanError), pytorch.failure_named("", ""):
        joined = call.run(list(map(np.concatenate, zip(first, second, strict=True))))
        alone = zip(call.run(first).values(), call.run(second).values(), strict=True)
        return all(map(pytorch.is_close, map(np.concatenate, alone), joined.values()))
    return False


def _by_place(module: Any, count: int, names: list[str]) -> Any:
    class ByPlace(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.m, self.training = module, False

        def forward(self, *given: Any) -> Any:
            return self.m(*given[:count], **dict(zip(names, given[count:], strict=True)))

    return ByPlace() if names else module


def _resized(program: Any, example: pytorch.Batch, more: int) -> pytorch.Batch:
    """With other floats, since examples are often zeros, and with each free axis longer."""
    inputs = (x for x in program.graph.nodes if x.name in program.graph_signature.user_inputs)
    found, random = [], np.random.default_rng(more)
    for node, values in zip(inputs, example, strict=True):
        shape = [
            _length(program, *x, more)
            for x in zip(node.meta["val"].shape, values.shape, strict=True)
        ]
        values = np.resize(values, shape)
        noise = random.normal(0, 0.1, shape) if values.dtype.kind == "f" else None
        found.append(values if noise is None else np.asarray(values + noise, values.dtype))
    return found


def _length(program: Any, axis: Any, now: int, more: int) -> int:
    if isinstance(axis, int) or not more:
        return now
    term = axis.node.expr
    ranges = {x: program.range_constraints[x] for x in term.free_symbols}
    return int(term.subs({x: min(max(y.lower, 2) + more, y.upper) for x, y in ranges.items()}))
