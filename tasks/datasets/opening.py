"""From a path and the user's options, to the source that they describe."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from calispan.tasks.datasets import tables
from calispan.tasks.datasets.audio import AudioSource, Listening
from calispan.tasks.datasets.detect import holds_arrays, open_source
from calispan.tasks.datasets.files import FileSource
from calispan.tasks.datasets.images import ImageDecoder, Preprocessing
from calispan.tasks.datasets.labels import ColumnLabels, FolderLabels, folder_labels
from calispan.tasks.datasets.media import Media
from calispan.tasks.datasets.processed import ProcessedImages
from calispan.tasks.datasets.sentences import SentenceSource, open_sentences
from calispan.tasks.datasets.source import DEFAULT_GROUP, Source
from calispan.tasks.datasets.tables import Columns, open_columns
from calispan.tasks.datasets.tokenizing import Tokenizing, open_tokenizer, own_tokenizer
from calispan.tasks.frontends.processors import TEXT, find_processor, kind_of
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import as_path, is_folder, is_remote
from calispan.tasks.support.errors import CalispanError, at_least, file_errors

Place = str | PathLike[str]


@dataclass(frozen=True)
class Reading:
    """The options that say how stored data becomes samples."""

    group: str = DEFAULT_GROUP
    preprocessing: Preprocessing | None = None
    tokenizer: Place | None = None
    processor: Place | None = None
    max_length: int | None = None
    columns: Columns = field(default_factory=Columns)
    listening: Listening = field(default_factory=Listening)
    sparse: bool = False

    def __post_init__(self) -> None:
        at_least(1, max_length=self.max_length, **self.listening._asdict())
        if self.processor and (self.tokenizer or self.preprocessing):
            raise CalispanError(
                "--processor prepares the data itself. Leave out --tokenizer and the image flags."
            )

    def home(self, model: Model | None) -> Path | None:
        """The folder of the processor that was named, or else the model's own."""
        return self._named[0] if self._named else model.home if model else None

    def opened(
        self, path: Path, model: Model | None, limit: int | None
    ) -> tuple[Source, ColumnLabels | FolderLabels | None]:
        home = self.home(model)
        media = Media(self.preprocessing, self.listening, home)
        with file_errors(path):
            is_plain_file = not (is_folder(path) or holds_arrays(path))
        own = is_plain_file and home and kind_of(home) == TEXT
        tokenizing = self._tokenizing(home) if self.tokenizer or own else None
        if is_plain_file and (self.columns.named or path.suffix.lower() in tables.SUFFIXES):
            return open_columns(path, self.columns, model, tokenizing, media, limit)
        if tokenizing:
            return open_sentences(path, tokenizing), None
        source = open_source(path, self.group, media, self.sparse)
        files = source.inner if isinstance(source, AudioSource) else source
        if not isinstance(files, FileSource) or files.list_file:
            return source, None
        return source, folder_labels(str(path), [files.records[x][0] for x in range(files.count)])

    def check_used(self, source: Source) -> None:
        """An option that would do nothing is a mistake."""
        decoder, is_text = getattr(source, "decoder", None), isinstance(source, SentenceSource)
        is_audio = isinstance(source, AudioSource)
        is_processed = isinstance(decoder, ProcessedImages) or getattr(source, "processor", None)
        is_table = hasattr(source, "rows") or getattr(
            getattr(source, "inner", source), "list_file", None
        )
        if self.max_length is not None and not is_text:
            raise CalispanError("--max-length is for sentences. Give --tokenizer too.")
        for given, is_used, kind, flags in (
            (
                self.preprocessing,
                isinstance(decoder, ImageDecoder),
                "made of images",
                "--resize, --mean, --std, --channels and --layout",
            ),
            (
                any(self.listening),
                is_audio,
                "made of recordings",
                "--sample-rate and --frame-length",
            ),
            (self.columns.named, is_table, "a table", "--column and --label-column"),
            (self.processor, is_text or is_processed, "what the processor takes", "--processor"),
        ):
            if given and not is_used:
                raise CalispanError(
                    f"{source.label}: is not {kind}, so {flags} would do nothing. Leave them out."
                )

    def flags(self) -> Iterator[str]:
        """Those that give a command the same options."""
        usual, own = asdict(Preprocessing()), asdict(self.preprocessing or Preprocessing())
        named = self._named and self._named[1]
        given: dict[str, Any] = {
            "group": None if self.group == DEFAULT_GROUP else self.group,
            **{name: value for name, value in own.items() if value != usual[name]},
            "tokenizer": self.tokenizer and (self._tokenizer_file or named),
            "processor": self.processor and named,
            "max_length": self.max_length,
            **self.listening._asdict(),
        }
        columns = [
            *(("column", x) for x in self.columns.inputs),
            ("label_column", self.columns.label),
        ]
        for name, value in (*given.items(), *columns):
            if value is not None:
                yield f"--{name.replace('_', '-')}"
                yield ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
        yield from ["--sparse"] * self.sparse

    def _tokenizing(self, home: Path | None) -> Tokenizing:
        if self._tokenizer_file:
            return open_tokenizer(self._tokenizer_file, self.max_length)
        assert home
        return own_tokenizer(home, self.max_length)

    @cached_property
    def _tokenizer_file(self) -> Path | None:
        """A tokenizer.json needs no transformers."""
        if self.tokenizer is None:
            return None
        path = as_path(self.tokenizer)
        is_given = is_remote(path) or path.suffix == ".json" or path.is_file()
        return path.absolute() if is_given or (path / "tokenizer.json").is_file() else None

    @cached_property
    def _named(self) -> tuple[Path, str] | None:
        if file := self._tokenizer_file:
            return None if is_remote(file) else (file if file.is_dir() else file.parent, str(file))
        return find_processor(given) if (given := self.processor or self.tokenizer) else None
