from dataclasses import dataclass
from typing import Annotated, Literal

from sdcli.errors import RequestError
from sdcli.settings.declare import Group, InputPicture, Setting, Webui

MaskMode = Literal["white", "black", "opaque", "transparent"]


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
    mask: Annotated[InputPicture | None, Setting("Repaint only where this picture is white.", names="picture")] = None
    mask_mode: Annotated[
        MaskMode | None,
        Setting(
            "Which part of the mask is repainted. Default: white, or opaque for strokes on a clear layer.",
            needs="mask",
            webui=Webui("Mask mode", {"Inpaint not masked": "black"}),
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask is not None and self.init_img is None:
            raise RequestError("A mask needs a picture to repaint (init_img).")
