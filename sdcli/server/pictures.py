"""Pictures as they travel in JSON."""

import base64

from sdcli.errors import RequestError
from sdcli.pictures.reading import opened
from sdcli.settings.declare import EncodedPicture, InputPicture


def as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode_picture(data: str | bytes, field: str) -> EncodedPicture:
    """Only its header is read, so a request that waits holds no more than was sent."""
    if isinstance(data, str):
        try:
            text = data.partition(",")[2] if data.startswith("data:") else data
            data = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            raise RequestError(f"{field} must be a picture in base64. The server opens no path or URL.") from None
    size_of(picture := EncodedPicture(data, f"`{field}`"))
    return picture


def size_of(picture: InputPicture) -> tuple[int, int]:
    with opened(picture) as image:
        return image.size


def has_clear_part(picture: InputPicture) -> bool:
    with opened(picture) as image:
        return image.has_transparency_data and any(image.convert("RGBA").getchannel("A").histogram()[:128])
