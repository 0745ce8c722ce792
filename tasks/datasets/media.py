"""Files as samples, and how each kind of file becomes tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from calispan.tasks.datasets import audio, images
from calispan.tasks.datasets.audio import AudioSource, Listening
from calispan.tasks.datasets.files import Decoder, FileSource, NumpyDecoder, RawDecoder, Record
from calispan.tasks.datasets.images import ImageDecoder, Preprocessing
from calispan.tasks.datasets.processed import ProcessedImages, Processor, open_processor
from calispan.tasks.datasets.source import Source
from calispan.tasks.frontends.processors import AUDIO, IMAGES, kind_of

RAW_SUFFIXES = (".bin", ".raw", ".data", ".dat")
SAMPLE_SUFFIXES = (*images.SUFFIXES, *audio.SUFFIXES, ".npy", *RAW_SUFFIXES)


class Media(NamedTuple):
    """What the user has said about images and recordings."""

    preprocessing: Preprocessing | None = None
    listening: Listening = Listening()
    home: Path | None = None
    """The folder of a Hugging Face processor."""

    def processor(self, kind: str) -> Processor | None:
        return open_processor(self.home, kind) if self.home and kind_of(self.home) == kind else None


def open_files(
    label: str, folder: Path, records: Sequence[Record], media: Media, list_file: Path | None = None
) -> Source:
    names = [name for record in records for name in record]
    decoder: Decoder
    if len(ending(names, audio.SUFFIXES)) == len(names) == len(records):
        files = FileSource(label, folder, records, len(records), RawDecoder(), list_file)
        return AudioSource.of(files, media.listening, media.processor(AUDIO))
    if len(ending(names, images.SUFFIXES)) == len(names) == len(records):
        options = media.preprocessing or Preprocessing()
        processor = None if media.preprocessing else media.processor(IMAGES)
        decoder = (
            ProcessedImages(processor)
            if processor
            else ImageDecoder(options, options.layout or "nhwc")
        )
    else:
        decoder = NumpyDecoder() if len(ending(names, (".npy",))) == len(names) else RawDecoder()
    return FileSource(label, folder, records, len(records), decoder, list_file)


def ending(names: Sequence[str], suffixes: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]
