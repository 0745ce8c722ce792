"""The files, such as labels, that a .tflite carries in a zip archive at its very end."""

import io
import zipfile
from typing import Any


def split_attachments(content: bytes) -> tuple[bytes, list[tuple[Any, bytes]]]:
    if content[-22:-18] != b"PK\x05\x06":
        return content, []
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            files = [(entry, archive.read(entry)) for entry in archive.infolist()]
    except zipfile.BadZipFile:
        return content, []
    return content[: min((entry.header_offset for entry, _ in files), default=None)], files


def attach(content: bytes, attachments: list[tuple[Any, bytes]]) -> bytes:
    if not attachments:
        return content
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        for entry, data in attachments:
            archive.writestr(entry, data)
    return stream.getvalue()


def with_attachments_of(original: bytes, content: bytes) -> bytes:
    return attach(content, split_attachments(original)[1])
