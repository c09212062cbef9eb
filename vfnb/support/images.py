"""Images as users hold them, and as endpoints take them.

An image is a PIL image, the bytes of an image file, or the `{"bytes": …, "path": …}` of an undecoded `datasets` column.
Pillow comes with matplotlib, and is imported only once there is an image.
"""

import base64
import functools
import hashlib
import io
import re
import sys
from typing import Any

# Endpoints take the named formats.
_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)"
    rb"|II\*\x00|MM\x00\*|BM....\x00{4}|....ftypavif",
    re.DOTALL,
)
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")
_EXIF_ORIENTATION = 0x0112


def is_pil_image(value: Any) -> bool:
    """Nothing can be an instance of a class that has not been imported."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, getattr(module, "Image", ()))


def is_image(value: Any) -> bool:
    return _file_of(value) is not None or is_pil_image(value)


def is_data_url(value: Any) -> bool:
    return isinstance(value, str) and _DATA_URL.match(value) is not None


def file_url(data: bytes) -> str | None:
    """The `data:` URL of an image file; None unless it is in a format that endpoints take."""
    signature = _SIGNATURE.match(data)
    if signature is None or signature.lastgroup is None:
        return None
    return f"data:image/{signature.lastgroup};base64,{base64.b64encode(data).decode()}"


def image_url(image: Any) -> str:
    """The `data:` URL of an image: its own file where endpoints will see that as it is meant, else a PNG."""
    data = _file_of(image)
    if data is not None:
        image = _open(data)
        url = file_url(data)
        if url and image.getexif().get(_EXIF_ORIENTATION, 1) == 1:
            return url
    file = io.BytesIO()
    _as_shown(image).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def load_image(data: bytes) -> Any:
    image = _open(data)
    image.load()  # Threads may share it, and loading is not safe for that.
    return image


def pixel_digest(image: Any) -> str:
    """SHA-256 of the size and the colours, in any file format or mode. Task keys depend on it: never change it."""
    data = _file_of(image)
    if data is not None:
        return _file_digest(data)
    pixels = _as_shown(image).convert("RGBA")
    digest = hashlib.sha256(f"{pixels.width}x{pixels.height}".encode())
    digest.update(pixels.tobytes())
    return digest.hexdigest()


@functools.lru_cache(maxsize=64)  # Each saved episode asks again.
def _file_digest(data: bytes) -> str:
    return pixel_digest(_open(data))


def _file_of(value: Any) -> bytes | None:
    if type(value) is dict and value.keys() <= {"bytes", "path"}:
        value = value.get("bytes")
    return bytes(value) if isinstance(value, bytes | bytearray) and _SIGNATURE.match(value) else None


def _open(data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF"))


def _as_shown(image: Any) -> Any:
    """A copy that is upright, with 8 bits to a channel, in a mode that PNG holds."""
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        return image
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow would clip these to 0..255, which leaves a 16-bit image white and one in 0..1 black.
        highest = image.convert("F").getextrema()[1]
        # A scale that followed the brightest pixel alone would make two images of one shape the same.
        full = 1 if image.mode == "F" and highest <= 1 else max(highest, 255 if highest <= 255 else 65535)
        scale = 255 / full
        return image.convert("F").point(lambda level: level * scale).convert("L")
    return image.convert("RGBA" if image.has_transparency_data else "RGB")
