"""Where a quantized model goes: to a file, or into a folder with its configuration."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from calispan.pipeline.publishing.outputs import PathArg
from calispan.tasks.backends import FORMATS
from calispan.tasks.frontends.hub import settings_files
from calispan.tasks.models.files import Pieces
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import as_path, is_remote, read_small
from calispan.tasks.support.errors import file_errors

# Other files may lie beside a tokenizer.json, such as the data itself.
_OF_A_MODEL = re.compile(
    r".*config(_\w+)?\.json|(tokenizer|special_tokens_map|added_tokens|modules|normalizer)\.json"
    r"|(\w+_)?(vocab|merges)\.(txt|json)|chat_template\.\w+|.*\.model"
)


class Destination(NamedTuple):
    model: Path
    settings: Mapping[Path, Path]
    """The files that go beside it, each with its original."""
    is_folder: bool = False

    @classmethod
    def of(cls, output: PathArg, model: Model, home: Path | None) -> "Destination":
        path = as_path(output)
        # A name such as "minilm-v2.1" has no suffix in the usual sense.
        is_named_so = home and not path.suffix[1:].isalpha()
        is_folder = (
            is_named_so or str(output).endswith("/") or (not is_remote(path) and path.is_dir())
        )
        if path.suffix.lower().lstrip(".") in FORMATS or not is_folder:
            return cls(path, {})
        name = model.path.stem if model.home else "model"
        # The model's own configuration wins, and the processor that was used does.
        settings = {
            path / file.relative_to(folder).as_posix(): file
            for folder in filter(None, (model.home, home))
            for file in settings_files(folder)
            if _OF_A_MODEL.fullmatch(file.name)
            and (file.name != "config.json" or folder == (model.home or home))
        }
        return cls(path / f"{name}.{model.format}", settings, True)

    @contextmanager
    def folders(self) -> Iterator[None]:
        """A job that fails leaves none behind."""
        wanted = sorted({x.parent for x in (self.model, *self.settings)}) if self.is_folder else []
        new = [x for x in wanted if not is_remote(x) and not x.is_dir()]
        try:
            for folder in new:
                with file_errors(folder, "write"):
                    folder.mkdir()
            yield
        finally:
            for folder in reversed(new):
                with suppress(OSError):
                    folder.rmdir()

    def copies(self) -> dict[Path, Pieces]:
        return {x: [read_small(y, "a model's settings")] for x, y in self.settings.items()}
