"""S3's answers from a dictionary, for tests that need too many requests for a real server."""

import hashlib
from types import SimpleNamespace

import s3fs
from fsspec.asyn import sync_wrapper


def answer_with(function, patch):
    patch.setattr(s3fs.S3FileSystem, "_call_s3", function)
    patch.setattr(s3fs.S3FileSystem, "call_s3", sync_wrapper(function))


class MemoryBucket:
    """Stands in for s3fs's `_call_s3`."""

    def __init__(self):
        self._objects = {}

    async def __call__(self, method, *_, **request):
        return getattr(self, method)(**request) or {}

    def put_object(self, Key, Body=b"", **_):
        self._objects[Key] = Body.read() if hasattr(Body, "read") else bytes(Body)

    def copy_object(self, Key, CopySource, **_):
        source = CopySource["Key"] if isinstance(CopySource, dict) else CopySource.split("/", 1)[1]
        self._objects[Key] = self._content(source)

    def delete_object(self, Key, **_):
        self._objects.pop(Key, None)

    def head_object(self, Key, **_):
        content = self._content(Key)
        return {"ETag": hashlib.md5(content).hexdigest(), "ContentLength": len(content)}

    def get_object(self, Key, Range="bytes=0-", **_):
        first, last = Range.removeprefix("bytes=").split("-")
        span = (
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        )
        pieces = [self._content(Key)[span]]

        async def read(*_):
            return pieces.pop() if pieces else b""

        body = SimpleNamespace(read=read, close=lambda: None)
        return {"Body": body, "ContentLength": len(pieces[0])}

    def list_objects_v2(self, Prefix="", Delimiter="", **_):
        files, folders = [], set()
        for key in sorted(key for key in self._objects if key.startswith(Prefix)):
            if Delimiter and "/" in key[len(Prefix) :]:
                folders.add(key[: key.index("/", len(Prefix)) + 1])
            else:
                head = self.head_object(key)
                files.append({"Key": key, "ETag": head["ETag"], "Size": head["ContentLength"]})
        prefixes = [{"Prefix": folder} for folder in folders]
        return {"Contents": files, "CommonPrefixes": prefixes, "KeyCount": len(files + prefixes)}

    def _content(self, key):
        if key not in self._objects:
            raise FileNotFoundError(key)
        return self._objects[key]
