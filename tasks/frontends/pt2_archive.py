"""Check a .pt2 file before PyTorch loads it, which would run any code that it holds."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from calispan.tasks.storage.paths import open_binary
from calispan.tasks.support.errors import CalispanError, file_errors

_PLAIN = re.compile(
    r"archive_(format|version)|byteorder|\.data/\w+|models/\w+\.json"
    r"|data/(weights|constants)/(\w+_config\.json|weight_\d+|tensor_\d+)"
)
_PICKLED = re.compile(r"data/(sample_inputs|weights|constants)/\w+\.pt")
# SymPy evaluates a shape's expression as Python. These are its own names, numbers and brackets.
_SHAPE = re.compile(
    r"(?:Symbol\('\w+'|Float\('[\d.e+-]+'|\b[A-Z]\w*|\b[a-z]+=|\b(?:true|false|(?:int_)?oo)\b"
    r"|[\d(), -])*+"
)
_OPERATOR = re.compile(r"torch\.ops\.\w+\.\w+(\.\w+)?|torch\.sym_\w+|(_operator|math)\.[a-z_]+")


def without_code(path: Path) -> io.BytesIO:
    """A copy that has only the members that were checked, so no other reader can see more."""
    copy = io.BytesIO()
    try:
        with (
            file_errors(path),
            open_binary(path) as file,
            zipfile.ZipFile(file) as archive,
            zipfile.ZipFile(copy, "w") as checked,
        ):
            for name in dict.fromkeys(archive.namelist()):
                member = name.partition("/")[2]
                if not member.startswith("extra/") and not name.endswith("/"):
                    checked.writestr(name, _checked(member or name, archive.read(name)))
    except _CodeError as error:
        raise CalispanError(
            f"{path}: holds {error}, which could run as the file is loaded. If you trust the file, "
            "load it with torch.export.load in Python, and give the program."
        ) from error
    except (zipfile.BadZipFile, ValueError, RecursionError) as error:
        raise CalispanError(
            f"{path}: not a .pt2 archive, or a cut-off one. Write it with torch.export.save."
        ) from error
    copy.seek(0)
    return copy


class _CodeError(Exception):
    """What was found."""


def _checked(member: str, content: bytes) -> bytes:
    if _PICKLED.fullmatch(member):
        try:
            if content:
                torch.load(io.BytesIO(content), weights_only=True, map_location="cpu")
        except Exception as error:  # It raises all kinds.
            raise _CodeError(f"pickled objects in {member}") from error
    elif not _PLAIN.fullmatch(member):
        raise _CodeError(f"pickled or compiled code in {member}")
    elif member.endswith(".json"):
        return json.dumps(json.loads(content, object_hook=_checked_object)).encode()
    return content


def _checked_object(entry: dict[str, Any]) -> dict[str, Any]:
    """The guards are Python source. They only check the shapes of inputs, so they can go."""
    if entry.get("use_pickle") or "custom_obj" in entry or "as_custom_obj" in entry:
        raise _CodeError("a pickled object")
    if "expr_str" in entry and not _SHAPE.fullmatch(str(entry["expr_str"])):
        raise _CodeError("code in place of a shape")
    if isinstance(target := entry.get("target"), str) and not _OPERATOR.fullmatch(target):
        raise _CodeError(f"a call of {target[:80]}")
    return {**entry, "guards_code": []} if "guards_code" in entry else entry
