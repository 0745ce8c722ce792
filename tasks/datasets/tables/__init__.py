"""Tables as samples: text, paths of files or numbers, each with an optional label."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from calispan.tasks.datasets.labels import ColumnLabels
from calispan.tasks.datasets.media import Media, open_files
from calispan.tasks.datasets.source import Source
from calispan.tasks.datasets.tables import choosing
from calispan.tasks.datasets.tables.columns import NumberColumns, TextColumns, listed_files
from calispan.tasks.datasets.tables.reading import SUFFIXES as SUFFIXES
from calispan.tasks.datasets.tables.reading import open_table
from calispan.tasks.datasets.tables.rows import spooled
from calispan.tasks.datasets.tokenizing import Tokenizing
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError


class Columns(NamedTuple):
    """Those that the user names."""

    inputs: Sequence[str] = ()
    label: str | None = None

    @property
    def named(self) -> list[str]:
        return [*self.inputs, *filter(None, [self.label])]


def open_columns(
    path: Path,
    asked: Columns,
    model: Model | None,
    tokenizing: Tokenizing | None,
    media: Media,
    limit: int | None,
) -> tuple[Source, ColumnLabels | None]:
    table = open_table(path, asked.named)
    label = [choosing.place_of(table, asked.label, "--label-column")] if asked.label else []
    places = [choosing.place_of(table, name, "--column") for name in asked.inputs]
    if len({*places, *label}) < len(places) + len(label):
        raise CalispanError(f"{path}: one column is named twice. Give each column one use.")
    if tokenizing:
        kind, places = choosing.TEXT, choosing.text_columns(table, places, label)
    else:
        kind, places = choosing.other_columns(table, places, label, model)
    rows = spooled(table, [*places, *label], None if kind == choosing.FILES else limit)
    labels = ColumnLabels(rows, pairs=bool(tokenizing and places[1:])) if label else None
    source: Source
    if tokenizing:
        source = TextColumns(
            str(path), path.absolute(), (), rows.count, tokenizing, rows=rows, width=len(places)
        )
    elif kind == choosing.FILES:
        folder, records = listed_files(rows, len(places))
        source = open_files(str(path), folder, records, media, path.absolute())
    else:
        source = NumberColumns(str(path), rows.count, rows, len(places), table.separator)
    return source, labels
