"""Which columns of a table are the samples. Where that is not clear, the choices are listed."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from calispan.tasks.datasets.media import SAMPLE_SUFFIXES
from calispan.tasks.datasets.tables.layout import NUMBER, plain
from calispan.tasks.datasets.tables.reading import Table, is_empty
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, listing, plural

TEXT, FILES, NUMBERS = "text", "paths", "numbers"
_INDICES = ("", "unnamed: 0", "__index_level_0__")  # As pandas saves its own.
_MOST_LISTED = 30


def place_of(table: Table, name: str, flag: str) -> int:
    """Letter case and spaces count only between names that are otherwise the same."""
    for spell in (str, plain):
        found = [i for i, own in enumerate(table.names) if spell(own) == spell(name)]
        if len(found) == 1:
            return found[0]
    problem = f"{len(found)} columns called" if found else "no column"
    remedy = "Rename all but one." if found else f"Choose from {_listed(table)}."
    raise CalispanError(f"{table.path}: has {problem} '{name}' for {flag}. {remedy}")


def text_columns(table: Table, named: list[int], label: Sequence[int]) -> list[int]:
    if len(named) > 2:
        raise CalispanError("A tokenizer takes one text or a pair. Give --column once or twice.")
    if named:
        return named
    kinds = _kinds(table, label)
    texts = [place for place, kind in kinds.items() if kind == TEXT]
    if len(texts) != 1:
        raise CalispanError(
            f"{table.path}: is a table, and it is not clear which column has the text. Give "
            f"--column NAME, or twice for pairs. Choose from {_listed(table, texts)}."
        )
    return texts


def other_columns(
    table: Table, named: list[int], label: Sequence[int], model: Model | None
) -> tuple[str, list[int]]:
    """What they hold, and their places."""
    kinds = _kinds(table, label)
    if not named:
        inputs = [plain(spec.name) for spec in model.inputs] if model else []
        by_name = {plain(table.names[place]): place for place in kinds}
        files = [place for place, kind in kinds.items() if kind == FILES]
        if model and by_name.keys() >= set(inputs) and _is_whole(table, by_name[inputs[0]], model):
            named = [by_name[name] for name in inputs]
        elif files[1:]:
            raise CalispanError(
                f"{table.path}: has several columns of paths. Give --column NAME for each of the "
                f"model's inputs. Choose from {_listed(table, files)}."
            )
        else:
            named = files or _all_numbers(table, kinds, model)
    found = {kinds.get(place, NUMBERS) for place in named}
    if len(found) > 1 or TEXT in found:
        odd = next((x for x in named if kinds.get(x) == TEXT), named[0])
        raise CalispanError(
            f"{table.path}: the column '{table.names[odd]}' holds {kinds.get(odd, NUMBERS)}. For "
            "text, give --tokenizer. Other columns must all hold numbers, or all paths of files."
        )
    return found.pop(), named


def _is_whole(table: Table, place: int, model: Model) -> bool:
    """Whether one column can be all of an input. A row of x, y and z may be for an input x."""
    cell, (spec, *others) = table.first_rows()[0][place], model.inputs
    is_one = len(spec.shape) < 2 or set(spec.shape[1:]) == {1}
    return bool(others or is_one or isinstance(cell, list) or _kind(cell) == FILES)


def _all_numbers(table: Table, kinds: dict[int, str], model: Model | None) -> list[int]:
    found = [place for place, kind in kinds.items() if kind == NUMBERS]
    first = table.first_rows()[0]
    given = sum(len(first[x]) if isinstance(first[x], list) else 1 for x in found)
    shapes = [x.shape[x.shape[:1] in ((None,), (1,)) :] for x in model.inputs] if model else []
    is_known = shapes and not any(None in shape for shape in shapes)
    sizes = [(math.prod(filter(None, x)), math.prod(filter(None, x[1:]))) for x in shapes]
    # The second count is for a model that takes batches of a fixed size.
    wanted = [sum(own) for own in zip(*sizes, strict=True)] if is_known else [given]
    if not found or given not in wanted or (model is None and TEXT in kinds.values()):
        takes = f", but {model.label} takes {wanted[0]}" if model and given not in wanted else ""
        raise CalispanError(
            f"{table.path}: is a table with {plural(given, 'number')} in a row{takes}. Give "
            "--label-column NAME for the labels, --column NAME for each column to use, or "
            f"--tokenizer for text. Choose from {_listed(table)}."
        )
    return found


def _kinds(table: Table, label: Sequence[int]) -> dict[int, str]:
    """By what most of each column's first cells hold, so that a bad cell is named later."""
    if not (rows := table.first_rows()):
        raise CalispanError(f"{table.path}: has no rows. Put the samples below a header.")
    found = {}
    for place, name in enumerate(table.names):
        kinds = [_kind(row[place]) for row in rows if not is_empty(row[place])]
        if kinds and place not in label and plain(name) not in _INDICES:
            found[place] = max((NUMBERS, FILES, TEXT), key=kinds.count)
    return found


def _kind(cell: Any) -> str:
    if not isinstance(cell, str):
        return NUMBERS if isinstance(cell, int | float | Decimal | list) else TEXT
    if NUMBER.fullmatch(cell.strip()) or plain(cell) in ("true", "false"):
        return NUMBERS
    return FILES if cell.strip().lower().endswith(SAMPLE_SUFFIXES) else TEXT


def _listed(table: Table, places: Sequence[int] = ()) -> str:
    names = [table.names[place] for place in places] or table.names
    return listing((f"'{name[:40]}'" for name in names), _MOST_LISTED) or "none"
