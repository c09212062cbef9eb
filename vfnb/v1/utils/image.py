"""Pictures in prompts."""

from typing import Any

from vfnb.support.images import image_url

__all__ = ["image_data_url"]


def image_data_url(image: Any) -> str:
    """A PIL image as the `data:` URL of a PNG, for `ImageUrlSource(url=...)`."""
    return image_url(image)
