"""An input picture and its mask: what the model is shown, and how its result goes back."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image, ImageChops, ImageFilter, ImageOps

from sdcli.errors import RequestError
from sdcli.pictures.geometry import Box, blurred, extended, fitted, region_around
from sdcli.pictures.masks import fitted_mask, read_mask
from sdcli.pictures.reading import flattened, read_input
from sdcli.request import Request
from sdcli.settings.sampling import MAX_SIDE, sized

_FILL_BLURS = ((256, 1), (64, 1), (16, 2), (4, 4), (2, 2), (0, 1))  # webui's radii, and how often each is laid on


@dataclass(frozen=True)
class Repainting:
    picture: Image.Image  # for the model, in RGB
    original: Image.Image  # at the output's size. Beside a mask, it keeps its transparency
    profile: bytes | None  # of its colours
    mask: Image.Image | None = None  # for the model: 255 wherever the final mask is not black
    opacity: Image.Image | None = None  # of the result over `original`
    region: Box | None = None  # the part of `original` that `picture` shows, if it is not all

    @property
    def is_unmarked(self) -> bool:
        return self.mask is not None and self.mask.getbbox() is None

    def pasted(self, result: Image.Image | None) -> Image.Image:
        """The output. With no result, that is the input."""
        if result is None or self.opacity is None:
            output = (result or self.original).copy()
        else:
            left, top, right, bottom = region = self.region or (0, 0, *self.original.size)
            patch = fitted(result, (right - left, bottom - top), "crop")
            output, opacity = self.original.copy(), self.opacity.crop(region)
            if output.mode == "RGBA":
                patch.putalpha(opacity)
                output.alpha_composite(patch, (left, top))
            else:
                output.paste(patch, region, opacity)
        output.info = {"icc_profile": self.profile} if self.profile else {}
        return output


def read_repainting(request: Request, model_side: int, notify: Callable[[str], None]) -> Repainting | None:
    if request.init_img is None:
        return None
    if request.only_masked and request.mask is None:
        raise RequestError("--only-masked needs --mask.")
    needs_all_pixels = request.only_masked or request.outpaint
    original, shape, profile = read_input(
        request.init_img, *(() if needs_all_pixels else (request.width, request.height))
    )
    mask = None if request.mask is None else read_mask(request.mask, request.mask_mode)
    if mask is not None and (needs_all_pixels or request.mask_blur):  # these are measured in the input's pixels
        mask = fitted_mask(mask, shape)
    if request.margins:
        original, mask = _outpainted(original, mask, request.margins)
        shape = original.size
    mask = mask and blurred(mask, request.mask_blur)

    if mask is not None and request.only_masked:
        size = request.width or model_side, request.height or model_side
        region = region_around(mask.getbbox() or (0, 0, *shape), request.mask_padding, size, shape)
        picture = fitted(flattened(original.crop(region)), size, "fill")
        opacity, mask = mask, fitted_mask(mask.crop(region), size, "fill")
    else:
        size, region = sized(shape, request.width, request.height, "The input picture"), None
        picture = fitted(flattened(original), size, request.resize_mode, shape)
        if mask is None:
            return Repainting(picture, picture, profile)
        original = fitted(original, size, request.resize_mode, shape) if original.mode == "RGBA" else picture
        mask = fitted_mask(mask, size, request.resize_mode, shape)
        opacity = ImageChops.add(mask, mask)  # as in webui. A blur then fades outside the strokes, and not within
    if request.masked_content != "original":
        picture = _filled(picture, mask)
    repainting = Repainting(picture, original, profile, mask.point([0] + [255] * 255), opacity, region)
    if repainting.is_unmarked:
        notify("The mask marks no part of the picture, so nothing is repainted.")
    return repainting


def _outpainted(picture: Image.Image, mask: Image.Image | None, margins: Box) -> tuple[Image.Image, Image.Image]:
    width, height = picture.width + margins[0] + margins[2], picture.height + margins[1] + margins[3]
    if width * height > MAX_SIDE**2:
        raise RequestError(f"--outpaint makes {width}x{height} pixels, past the limit of {MAX_SIDE}x{MAX_SIDE}.")
    return extended(picture, margins), ImageOps.expand(mask or Image.new("L", picture.size), margins, 255)


def _filled(picture: Image.Image, mask: Image.Image) -> Image.Image:
    """Spreads the colours around the mask into it."""
    kept, filled = Image.new("RGBa", picture.size), Image.new("RGBA", picture.size)
    kept.paste(picture.convert("RGBA").convert("RGBa"), mask=ImageChops.invert(mask))
    for radius, times in _FILL_BLURS:
        layer = kept.filter(ImageFilter.GaussianBlur(radius)).convert("RGBA")
        for _ in range(times):
            filled.alpha_composite(layer)
    return filled.convert("RGB")
