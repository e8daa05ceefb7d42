"""What one client may ask for. docs/server.md states these."""

from math import prod

from sdcli.errors import RequestError
from sdcli.request import Request
from sdcli.server.pictures import size_of
from sdcli.settings.sampling import MAX_SIDE

MAX_BODY = 64 << 20
MAX_QUEUE = 64  # requests that wait
MAX_PICTURES = 64
MAX_PIXELS = 4096**2  # of a picture, as it is sampled
MAX_TOTAL_PIXELS = 2**27  # of an answer's pictures
MAX_INPUT_PIXELS = MAX_SIDE**2  # of a request's pictures
_USUAL_ZOOM = 4  # of an upscaler, which is not open yet


def check_limits(request: Request, usual_side: int) -> None:
    """From the settings and the pictures' headers alone."""
    if request.batch_count > MAX_PICTURES:
        raise RequestError(f"{request.batch_count} pictures are past this server's limit of {MAX_PICTURES} at once.")
    if sum(prod(size_of(each)) for each in request.named("picture")) > MAX_INPUT_PIXELS:
        raise RequestError(f"The input pictures are past this server's limit of {MAX_INPUT_PIXELS:,} pixels in all.")
    source = size_of(request.init_img) if request.init_img else None
    if source and not request.only_masked:
        left, top, right, bottom = request.margins or (0, 0, 0, 0)
        width, height = _sized(source, request.width, request.height)
        sizes = [(width + left + right, height + top + bottom)]
    else:
        sizes = [(request.width or usual_side, request.height or usual_side)]
    if request.hires:
        sizes.append(_sized(sizes[0], request.hires_width, request.hires_height, request.hires_scale))
    check_size(max(sizes, key=prod))
    each = prod(source if source and request.only_masked else sizes[-1])
    check_total(request.batch_count * each * (_USUAL_ZOOM**2 if request.upscale_model else 1))


def check_size(size: tuple[int, int]) -> None:
    if prod(size) > MAX_PIXELS:
        raise RequestError("{}x{} is past this server's limit of 4096x4096 pixels.".format(*size))


def check_total(pixels: float) -> None:
    if pixels > MAX_TOTAL_PIXELS:
        raise RequestError(f"The answer would be past this server's limit of {MAX_TOTAL_PIXELS:,} pixels in all.")


def _sized(size: tuple[int, int], width: int | None, height: int | None, scale: float = 1) -> tuple[int, int]:
    scale = width / size[0] if width else height / size[1] if height else scale
    return width or round(size[0] * scale), height or round(size[1] * scale)
