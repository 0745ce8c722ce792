"""A Recipe as a file that people can read and edit. See docs/formats.md."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from calispan.tasks.graph import Graph
from calispan.tasks.graph.edits import ROTATED, SMOOTHED
from calispan.tasks.models.model import Model
from calispan.tasks.schemes import DTYPES
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.storage.paths import read_small
from calispan.tasks.support.errors import CalispanError, listing
from calispan.tasks.targets import choose_target
from calispan.tasks.targets.recipe import SELECTION, Decision, Reason, Recipe, named_scheme
from calispan.tasks.targets.target import Form, Target

FORMAT, VERSION = "calispan-recipe", 2
_REASONS = {reason.name.lower(): reason for reason in Reason}


class _Row(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str


class _Step(_Row):
    gain_db: float | None = None


class _End(_Row):
    type: str
    reason: str = ""
    why: str = ""


class _Tensor(_Row):
    op_type: str = ""
    precision: str = ""
    reason: str = ""
    why: str = ""
    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        low, high = (math.nan if end is None else end for end in (self.min, self.max))
        if (self.min, self.max) != (None, None) and not -math.inf < low <= high < math.inf:
            raise ValueError(
                f"It has the range {self.min} to {self.max}; expected finite min <= max"
            )


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    format: str
    version: int
    model_digest: str
    method: str
    target: str
    form: Form
    dtype: str
    weight_bits: int
    integer_only: bool
    held_out: bool
    steps: list[_Step]
    io: list[_End]
    tensors: list[_Tensor]


def encode(recipe: Recipe, graph: Graph) -> bytes:
    """With one line for each tensor, so that it is easy to search and to compare."""
    rows, target = [], recipe.target
    for name in (*graph.sources, *graph.makers):
        op_type = graph.makers[name].op_type if name in graph.makers else "INPUT"
        low, high = recipe.ranges.get(name, (None, None))
        if low is not None or name in recipe.operators:
            rows.append(_Tensor(name, op_type, *_words(recipe.operators.get(name)), low, high))
        for added in (x for x in (name + SMOOTHED, name + ROTATED) if x in recipe.ranges):
            rows.append(_Tensor(added, min=recipe.ranges[added][0], max=recipe.ranges[added][1]))
    assert target.scheme.weights
    document = _Document(
        *(FORMAT, VERSION, recipe.model_digest, recipe.method, target.name, target.form),
        *(target.scheme.dtype, target.scheme.weights.bits, target.integer_only, recipe.held_out),
        [_Step(*each) for each in recipe.steps.items()],
        [_End(name, *_words(each)) for name, each in recipe.io.items()],
        rows,
    )
    lines = []
    for key, value in msgspec.to_builtins(document).items():
        entries = value if isinstance(value, list) else None
        table = ",".join(f"\n  {json.dumps(row, ensure_ascii=False)}" for row in entries or ())
        lines.append(f' "{key}": ' + (json.dumps(value) if entries is None else f"[{table}\n ]"))
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _words(decision: Decision | None) -> tuple[str, str, str]:
    reason = decision.reason.name.lower() if decision and decision.reason else ""
    return (decision.scheme.name, reason, decision.why) if decision else ("", "", "")


def read_for(path: Path, model: Model) -> Recipe:
    content, given = read_small(path, "a recipe"), None
    try:
        given = json.loads(content)
        document = msgspec.convert(_current(given, model), _Document)
        if document.model_digest == model.digest:
            return _decode(document, model)
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}"
    except (UnicodeError, RecursionError):
        problem = "it is not JSON"
    except (ValueError, msgspec.ValidationError, CalispanError) as error:
        problem = _with_name(str(error).rstrip("."), given)
    else:
        problem = f"it was made for another model than {model.label}"
    raise CalispanError(f"{path}: {problem}. Correct it, or write it again with --save-recipe.")


def _current(given: Any, model: Model) -> Any:
    if not isinstance(given, dict) or given.get("format") != FORMAT:
        raise ValueError(f'it is not a recipe: expected "format": "{FORMAT}"')
    if given.get("version") == 1:
        # The model's format set the target then, and selection set the form.
        steps = msgspec.convert(given.get("steps"), list[_Step])
        form = Form.TUNED if any(step.name == SELECTION for step in steps) else Form.PLAIN
        is_ones = str(given.get("dtype")).strip().lower() == "uint8"
        name = "cpu" if model.format == "onnx" else "one" if is_ones else "litert"
        return {**given, "target": name, "form": form}
    if given.get("version") != VERSION:
        raise ValueError(
            f"it has version {given.get('version')!r}, but this calispan reads 1 and {VERSION}"
        )
    return given


def _decode(document: _Document, model: Model) -> Recipe:
    settings = document.dtype.strip().lower(), document.weight_bits, document.integer_only
    target = replace(choose_target(model, *settings, document.target), form=document.form)
    for rows in (document.steps, document.io, document.tensors):
        for name, count in Counter(row.name for row in rows).most_common(1):
            if count > 1:
                raise ValueError(f"'{name}' is in it twice")
    tensors = document.tensors
    return Recipe(
        document.method,
        target,
        {x.name: (x.min, x.max) for x in tensors if x.min is not None and x.max is not None},
        {x.name: _decision(x, "precision", target) for x in tensors if x.precision},
        {x.name: _decision(x, "type", target) for x in document.io},
        document.held_out,
        document.model_digest,
        {step.name: step.gain_db for step in document.steps},
    )


def _decision(row: _End | _Tensor, key: str, target: Target) -> Decision:
    hybrids = [each.name for each in target.hybrids if isinstance(row, _Tensor)]
    name = getattr(row, key).strip().lower()
    choices = list(dict.fromkeys((*DTYPES, target.wide.name, *hybrids, FLOAT.name)))
    if name not in choices:
        raise ValueError(
            f'\'{row.name}\' has "{name}" as "{key}", which must be one of {listing(choices)}'
        )
    # Version 1 has only the words.
    worded = next((x for x in Reason if x.value == row.why), Reason.MEASURED if row.why else None)
    return Decision(named_scheme(name, target), _REASONS.get(row.reason, worded), row.why)


def _with_name(problem: str, given: Any) -> str:
    """A reader knows a row by its name, and not by its number."""
    with suppress(LookupError, TypeError):
        if found := re.search(r"`\$\.(\w+)\[(\d+)\]", problem):
            return f"{problem}, which is '{given[found[1]][int(found[2])]['name']}'"
    return problem
