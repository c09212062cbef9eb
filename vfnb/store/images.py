"""A run's `images/` folder, which holds each image once. In a row, a short reference stands for its `data:` URL."""

import base64
import binascii
import contextlib
import hashlib
import re
import warnings
from collections.abc import Callable
from pathlib import Path

from vfnb.records.errors import VfnbWarning
from vfnb.store import layout

# Both work on a row's bytes, so that no other code has to know. A smaller image is not worth a file.
# Most rows have no ";" or "~", and a search for one byte is ten times as fast as for several.
_URL = re.compile(rb'"data:image/(png|jpeg|gif|webp);base64,([A-Za-z0-9+/=]{2000,})"')
_REFERENCE = re.compile(rb'"vfnb-image~([0-9a-f]{64}\.(png|jpeg|gif|webp))"')
_REMEMBERED = 16


class ImageFolder:
    """The images of the run in this folder."""

    def __init__(self, run: Path) -> None:
        self._path = run / layout.IMAGES
        # The rollouts of a task come together, and each row has its image several times.
        self._recent: dict[bytes, bytes] = {}

    def without_images(self, row: bytes, write: Callable[[Path, bytes], None]) -> bytes:
        """The row with references. Each image is first given to `write`, unless its file is there."""

        def reference(url: re.Match[bytes]) -> bytes:
            with contextlib.suppress(binascii.Error):
                data = base64.b64decode(url[2])
                if base64.b64encode(data) == url[2]:
                    name = f"{hashlib.sha256(data).hexdigest()}.{url[1].decode()}"
                    if self._read(name) is None:
                        write(self._path / name, data)
                    return b'"vfnb-image~%s"' % name.encode()
            return url[0]

        return self._replaced(_URL, reference, row) if b";" in row and b"data:image/" in row else row

    def with_images(self, row: bytes) -> bytes:
        def url(reference: re.Match[bytes]) -> bytes:
            if (data := self._read(reference[1].decode())) is not None:
                return b'"data:image/%s;base64,%s"' % (reference[2], base64.b64encode(data))
            text = f"An image is missing from {self._path}, or damaged. Copy the run's whole folder again."
            warnings.warn(text, VfnbWarning, stacklevel=1)
            return reference[0]

        return self._replaced(_REFERENCE, url, row) if b"~" in row and b"vfnb-image~" in row else row

    def _replaced(self, pattern: re.Pattern[bytes], replace: Callable[[re.Match[bytes]], bytes], row: bytes) -> bytes:
        def remembered(match: re.Match[bytes]) -> bytes:
            if len(self._recent) > _REMEMBERED:
                self._recent = {}
            recent, found = self._recent, match[0]
            return recent.get(found) or recent.setdefault(found, replace(match))

        return pattern.sub(remembered, row)

    def _read(self, name: str) -> bytes | None:
        """None unless it has the digest in its name, so that a link in a run from elsewhere reads no other file."""
        with contextlib.suppress(OSError):
            data = (self._path / name).read_bytes() if (self._path / name).is_file() else b""
            if name.startswith(hashlib.sha256(data).hexdigest()):
                return data
        return None
