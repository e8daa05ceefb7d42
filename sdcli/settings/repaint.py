import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from sdcli.errors import RequestError
from sdcli.settings.declare import Group, InputPicture, Setting, Webui

MaskMode = Literal["white", "black", "opaque", "transparent"]
ResizeMode = Literal["stretch", "crop", "fill"]

_Masked = partial(Setting, needs="mask", or_needs="outpaint")


def _margins(typed: str) -> str:
    sides = re.fullmatch(",".join([r"\s*([0-9]{1,5})\s*"] * 4), typed)
    if not sides or not any(map(int, sides.groups())):
        raise RequestError(
            f"outpaint takes the pixels to add at the left, top, right and bottom, such as 64,0,64,0, not {typed[:40]!r}."
        )
    return ",".join(sides.groups())


@dataclass(frozen=True, kw_only=True)
class RepaintSettings(Group):
    title = "Input"

    init_img: Annotated[
        InputPicture | None, Setting("The picture to repaint.", ["--init-img", "-i"], names="picture")
    ] = None
    strength: Annotated[
        float,
        Setting(
            "0 keeps the picture, 1 replaces it.", range=(0, 1), needs="init_img", webui=Webui("Denoising strength")
        ),
    ] = 0.75
    resize_mode: Annotated[
        ResizeMode,
        Setting(
            "How the picture takes the proportions of -W and -H. fill repeats its edges.",
            needs="init_img",
            webui=Webui("Resize mode", implied="stretch"),
        ),
    ] = "stretch"
    mask: Annotated[
        InputPicture | None, Setting("Repaint only where this picture is white. Dark greys blend.", names="picture")
    ] = None
    mask_mode: Annotated[
        MaskMode | None,
        Setting(
            "Which part of the mask is repainted. Default: white, or opaque for strokes on a clear layer.",
            needs="mask",
            webui=Webui("Mask mode", {"Inpaint not masked": "black"}),
        ),
    ] = None
    mask_blur: Annotated[
        int, _Masked("Softens the mask's edge, in the input's pixels.", range=(0, 256), webui=Webui("Mask blur"))
    ] = 0
    only_masked: Annotated[
        bool,
        Setting(
            "Draw the region around the mask at the model's size, or at -W and -H, and paste it back.",
            needs="mask",
            webui=Webui("Inpaint area", {"Only masked": True, "Whole picture": False}, implied=False),
        ),
    ] = False
    mask_padding: Annotated[
        int,
        Setting(
            "Pixels of context in that region.",
            range=(0, 8192),
            needs="only_masked",
            webui=Webui("Masked area padding"),
        ),
    ] = 32
    masked_content: Annotated[
        Literal["original", "fill", "noise", "nothing"],
        _Masked(
            "What the masked part starts from. noise and nothing want a strength near 1.",
            webui=Webui("Masked content", {"latent noise": "noise", "latent nothing": "nothing"}, implied="original"),
        ),
    ] = "original"
    outpaint: Annotated[
        str | None,
        Setting(
            "Add this many pixels at the left, top, right and bottom, and paint them.",
            parse=_margins,
            needs="init_img",
            webui=Webui("Outpaint"),
            typer={"metavar": "L,T,R,B"},
        ),
    ] = None

    @property
    def margins(self) -> tuple[int, int, int, int] | None:
        if self.outpaint is None:
            return None
        left, top, right, bottom = map(int, self.outpaint.split(","))
        return left, top, right, bottom

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask is not None and self.init_img is None:
            raise RequestError("A mask needs a picture to repaint (init_img).")
        if self.only_masked and (self.outpaint or self.resize_mode != "stretch"):
            other = "--outpaint" if self.outpaint else "--resize-mode"
            raise RequestError(f"--only-masked keeps the input's size, so it cannot go with {other}.")
        if self.outpaint and self.strength == 0:
            raise RequestError("--outpaint has to paint the margins, so it cannot go with --strength 0.")
