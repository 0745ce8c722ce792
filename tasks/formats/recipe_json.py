"""A Recipe as a file that people can read and edit. See docs/formats.md."""

import json
import math
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from calispan.tasks.core.recipe import DTYPES, FLOAT, PRECISIONS, STEPS, Decision, Recipe
from calispan.tasks.graph import Graph
from calispan.tasks.graph.edits import ROTATED, SMOOTHED
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import read_small
from calispan.tasks.support.errors import CalispanError, listing

FORMAT, VERSION = "calispan-recipe", 1
_SETTINGS = {
    "model_digest": str,
    "method": str,
    "dtype": str,
    "weight_bits": int,
    "integer_only": bool,
    "held_out": bool,
}
_FIELDS = ("name", "op_type", "precision", "why", "min", "max")


class _MistakeError(Exception):
    """What is wrong, and where in the file."""


def encode(recipe: Recipe, graph: Graph) -> bytes:
    """With one line for each tensor, so that it is easy to search and to compare."""
    rows = []
    for name in (*graph.sources, *graph.makers):
        row: dict[str, Any] = {"name": name}
        row["op_type"] = graph.makers[name].op_type if name in graph.makers else "INPUT"
        row |= _decided("precision", recipe.operators.get(name))
        row |= zip(("min", "max"), recipe.ranges.get(name, ()), strict=False)
        if len(row) > 2:
            rows.append(row)
        for added in (name + SMOOTHED, name + ROTATED):
            if ends := recipe.ranges.get(added):
                rows.append({"name": added, "min": ends[0], "max": ends[1]})
    steps = [{"name": name, "gain_db": gain} for name, gain in recipe.steps.items()]
    io = [{"name": name, **_decided("type", each)} for name, each in recipe.ends.items()]
    head = {"format": FORMAT, "version": VERSION, **{x: getattr(recipe, x) for x in _SETTINGS}}
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    tables: dict[str, list[Any]] = {"steps": steps, "io": io, "tensors": rows}
    for key, table in tables.items():
        entries = ",".join(f"\n  {json.dumps(row, ensure_ascii=False)}" for row in table)
        lines.append(f' "{key}": [{entries}\n ]')
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _decided(key: str, decision: Decision | None) -> dict[str, str]:
    fields = {key: decision.dtype, "why": decision.why} if decision else {}
    return {name: value for name, value in fields.items() if value}


def read(path: Path) -> Recipe:
    content = read_small(path, "a recipe")
    try:
        return _decode(json.loads(content))
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}"
    except (ValueError, RecursionError):
        problem = "it is not JSON"
    except _MistakeError as error:
        problem = str(error)
    raise CalispanError(f"{path}: {problem}. Correct it, or write it again with --save-recipe.")


def _decode(document: Any) -> Recipe:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _MistakeError(f'it is not a recipe: expected "format": "{FORMAT}"')
    if document.get("version") != VERSION:
        raise _MistakeError(
            f"it has version {document.get('version')!r}, but this calispan reads {VERSION}"
        )
    _check_keys(document, ("format", "version", *_SETTINGS, "steps", "io", "tensors"), "the recipe")
    settings = {key: _field(document, key, kind, "the recipe") for key, kind in _SETTINGS.items()}
    settings["dtype"] = _decision(document, "dtype", DTYPES, "the recipe").dtype
    ranges, operators = {}, {}
    for name, row in _rows(document, "tensors", _FIELDS).items():
        if "precision" in row:
            operators[name] = _decision(row, "precision", PRECISIONS, f"'{name}'")
        if "min" in row or "max" in row:
            low, high = (_field(row, end, float, f"'{name}'") for end in ("min", "max"))
            if not (math.isfinite(low) and math.isfinite(high) and low <= high):
                raise _MistakeError(
                    f"'{name}' has the range {low:g} to {high:g}; expected finite min <= max"
                )
            ranges[name] = (low, high)
    ends = {
        name: _decision(row, "type", PRECISIONS, f"'{name}' under io")
        for name, row in _rows(document, "io", ("name", "type", "why")).items()
    }
    listed = _rows(document, "steps", ("name", "gain_db"))
    for name in listed.keys() - set(STEPS):
        raise _MistakeError(f"there is no step '{name}'; expected {listing(STEPS)}")
    gains = {name: listed[name].get("gain_db") for name in STEPS if name in listed}
    steps = {name: gain if isinstance(gain, int | float) else None for name, gain in gains.items()}
    return Recipe(**settings, ranges=ranges, operators=operators, ends=ends, steps=steps)


def _rows(document: Mapping[str, Any], key: str, fields: Collection[str]) -> dict[str, Any]:
    rows: dict[str, Any] = {}
    for number, row in enumerate(_field(document, key, list, "the recipe"), 1):
        place = f"entry {number} of {key}"
        name = _field(row if isinstance(row, dict) else {}, "name", str, place)
        _check_keys(row, fields, f"'{name}'")
        if rows.setdefault(name, row) is not row:
            raise _MistakeError(f"'{name}' is in {key} twice")
    return rows


def _field(row: Mapping[str, Any], key: str, kind: type, place: str) -> Any:
    value = row.get(key)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        wanted = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
        found = f"has {json.dumps(value)[:60]} as" if key in row else "lacks"
        raise _MistakeError(f'{place} {found} "{key}", which must be {wanted.get(kind, "a list")}')
    return value


def _decision(row: Mapping[str, Any], key: str, choices: Collection[str], place: str) -> Decision:
    dtype = _field(row, key, str, place).strip().lower()
    dtype = FLOAT if dtype == "float" else dtype
    if dtype not in choices:
        raise _MistakeError(
            f'{place} has "{dtype}" as "{key}", which must be one of {listing(choices)}'
        )
    return Decision(dtype, str(row.get("why") or ""))


def _check_keys(row: Mapping[str, Any], known: Collection[str], place: str) -> None:
    for key in row.keys() - set(known):
        close = get_close_matches(key.lower(), known, 1) or known
        raise _MistakeError(f'{place} has the unknown key "{key}"; expected {listing(close, 10)}')


def read_for(path: Path, model: Model) -> Recipe:
    recipe = read(path)
    if recipe.model_digest != model.digest:
        raise CalispanError(
            f"{path}: was made for another model than {model.label}. Give that very file, or "
            "make a new recipe with --save-recipe."
        )
    return recipe
