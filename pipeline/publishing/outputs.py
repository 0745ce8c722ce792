"""An output path, and whether it may be written."""

import secrets
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.formats import zarr_store
from calispan.tasks.formats.zarr_io import is_store_name, is_zarr
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import (
    as_path,
    beside,
    delete_file,
    exists,
    files_under,
    is_file,
    is_folder,
    is_remote,
    names_in,
    real,
)
from calispan.tasks.support.errors import CalispanError, ResourceError, file_errors, one_line

PathArg = str | PathLike[str]


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool = False
    append: bool = False
    appendable: bool = False
    force: bool = False
    """Whether to append even samples that it has, or that were prepared in another way."""

    @property
    def target(self) -> Path:
        """What gets replaced. A symbolic link is kept, and written through."""
        return real(self.path)

    @property
    def is_store(self) -> bool:
        return is_store_name(self.path)

    def beside(self, purpose: str) -> Path:
        return beside(self.target, purpose)

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuse now what would otherwise fail, or do harm, after the work is done."""
        self.check_place(inputs)
        self.check_finished()
        self.check_replaceable()

    def check_place(self, inputs: Iterable[Path]) -> None:
        with file_errors(self.path, "write"):
            remote = is_remote(self.path)
            if not remote and not self.target.parent.is_dir():
                raise CalispanError(f"{self.path}: its folder does not exist. Create it first.")
            self._check_inputs(inputs)
            self._check_kind()
            if remote:
                self._check_bucket()
            else:
                tempfile.TemporaryFile(dir=self.target.parent).close()

    def _check_bucket(self) -> None:
        """Where nothing can be deleted, a lease could never be given back."""
        probe, refusal = self.beside(f"{secrets.token_hex(8)}.probe"), ""
        probe.write_bytes(b"")
        try:
            delete_file(probe)
        except PermissionError as error:
            refusal = f" ({one_line(error)})"
        if refusal or is_file(probe):
            raise ResourceError(
                f"{self.path}: the bucket refuses to delete objects there{refusal}, which "
                "calispan must do with its own hidden ones. Allow that, or write to a disk."
            )

    def check_finished(self) -> None:
        if not self.overwrite and zarr_store.is_unfinished(self.target):
            raise CalispanError(
                f"{self.path}: holds another job's unfinished work. Finish that job, "
                "or use --overwrite to replace the store."
            )

    @property
    def occupied(self) -> bool:
        """Whether replacing it would lose something that was published."""
        target = self.target
        with file_errors(self.path):
            if not is_folder(target):
                return is_file(target)
            if zarr_store.is_run_store(target):
                return zarr_store.holds_runs(target) or is_folder(target / zarr_store.KEPT)
            return any(files_under(target))

    def check_replaceable(self) -> None:
        with file_errors(self.path):
            self._check_kind()
        if not (self.overwrite or self.append) and self.occupied:
            append = "--append to add to it or " if self.appendable else ""
            raise CalispanError(f"{self.path}: exists. Use {append}--overwrite to replace it.")

    def _check_kind(self) -> None:
        target = self.target
        if is_folder(target):
            if not self.is_store or (not is_zarr(target) and self._holds_other_files()):
                raise CalispanError(f"{self.path}: is a folder of other files. Use another name.")
        elif exists(target) and (self.is_store or not is_file(target)):
            raise CalispanError(f"{self.path}: is another kind of file. Use another name.")

    def _holds_other_files(self) -> bool:
        """A job that is killed as it puts an array into a bucket leaves only chunks there."""
        names = names_in(self.target)
        return bool(
            set(names) - {"c"} if is_remote(self.target) else set(names) - {"zarr.json.draft"}
        )

    def _check_inputs(self, inputs: Iterable[Path]) -> None:
        target = self.target
        present = exists(target)
        if not present and not any(map(is_store_name, target.parents)):
            return
        for path in inputs:
            if is_remote(path) != is_remote(target):
                continue
            source = real(path)
            nested = target in source.parents or (
                source in target.parents and is_store_name(source)
            )
            same = source == target
            if present and not is_remote(source):
                same = source.exists() and target.samefile(source)  # Hard links too.
            if nested or same:
                raise CalispanError(
                    f"{self.path}: would overwrite this job's own input. Use another name."
                )


def checked_output(path: PathArg, overwrite: bool, inputs: Iterable[Path]) -> Output:
    output = Output(as_path(path), overwrite)
    output.check(inputs)
    return output


def job_inputs(dataset: Dataset | None, model: Model | None) -> Iterable[Path]:
    if model:
        yield from (model.path, *model.weight_files)
    if dataset:
        yield from dataset.source.paths()


def require_suffix(path: PathArg, suffixes: tuple[str, ...], what: str) -> None:
    if as_path(path).suffix.lower() not in suffixes:
        raise CalispanError(f"{path}: {what}, so its name must end in {' or '.join(suffixes)}.")
