"""Several pictures on one sheet, with labels if they differ by a setting."""

import math
from collections.abc import Sequence

from PIL import Image

_SIDE = 4096
_ONE_ROW = 6  # the most labelled pictures that are set side by side without wrapping


class ContactSheet:
    """Pictures are shrunk as they come, as far as it takes to keep the sheet within 4096 pixels a side."""

    def __init__(self, count: int, across: Sequence[str] = (), down: Sequence[str] = ()) -> None:
        """With both lists of labels, the sheet is a table. With `across` alone, each picture has a caption."""
        self._across, self._down = across, down
        self._columns = len(across) if down or 0 < len(across) <= _ONE_ROW else math.ceil(math.sqrt(count))
        self._rows = math.ceil(count / self._columns)
        self._pictures: list[tuple[Image.Image, tuple[int, int]]] = []

    def add(self, picture: Image.Image) -> None:
        scale = min(1, _SIDE / (self._columns * picture.width), _SIDE / (self._rows * picture.height))
        self._pictures.append((picture.resize(_scaled(picture.size, scale)), picture.size))

    @property
    def image(self) -> Image.Image:
        """Each cell has the largest picture's size, and all pictures have one scale."""
        from PIL import ImageDraw, ImageFont  # slow to import, and most commands make no sheet

        full = [max(sides) for sides in zip(*(size for _, size in self._pictures), strict=True)]
        scale = min(1, _SIDE / (self._columns * full[0]), _SIDE / (self._rows * full[1]))
        font_size = max(10, min(_scaled(full, scale)) // 14)
        band = 2 * font_size if self._across else 0
        font = ImageFont.load_default(font_size) if self._across else None
        widest = max((font.getlength(label[:40]) for label in self._down if font), default=0)
        left = int(widest) + band if self._down else 0
        top, caption = (band, 0) if self._down else (0, band)
        scale = min(1, (_SIDE - left) / (self._columns * full[0]), ((_SIDE - top) / self._rows - caption) / full[1])
        width, height = _scaled(full, scale)

        sheet = Image.new("RGB", (left + self._columns * width, top + self._rows * (caption + height)), "white")
        draw = ImageDraw.Draw(sheet)

        def label(text: str, x: float, y: float, room: int) -> None:
            assert font is not None
            text = " ".join(text[:200].split())
            while text[1:] and font.getlength(text) > room:
                text = text[:-2] + "…"
            draw.text((x, y), text, "black", font, anchor="mm")

        for index, (picture, size) in enumerate(self._pictures):
            row, column = divmod(index, self._columns)
            x, y = left + column * width, top + row * (caption + height) + caption
            picture = picture.resize(_scaled(size, scale)).convert("RGBA")
            sheet.paste(picture, (x + (width - picture.width) // 2, y + (height - picture.height) // 2), picture)
            if index < len(self._across):
                label(self._across[index], x + width / 2, y - band / 2, width - 4)
            if self._down and not column:
                label(self._down[row], left / 2, y + height / 2, left - 4)
        return sheet


def _scaled(size: Sequence[int], scale: float) -> tuple[int, int]:
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
