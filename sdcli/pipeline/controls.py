"""A request's ControlNets and IP-Adapter: opened, fitted to the model, and scheduled over the steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sdcli.errors import RequestError
from sdcli.kernels.weights import Floats
from sdcli.models.model import Model
from sdcli.request import Request
from sdcli.settings.control import ControlUnit

if TYPE_CHECKING:
    from sdcli.models.addons import Addon
    from sdcli.models.controlnet import Control, ControlNet
    from sdcli.models.ip_adapter import IpAdapter, VisionEncoder

_UNION_TYPES = {
    "pose": 0, "depth": 1, "scribble": 2, "softedge": 2, "canny": 3, "lineart": 3, "mlsd": 3, "normal": 4,
    "segmentation": 5, "tile": 6, "repaint": 7, "inpaint": 7,
}  # fmt: skip
_FADE, _UNFADED = 0.825, 12  # outside the balanced mode: from one residual to the next, and the one that keeps it all


@dataclass(frozen=True, eq=False)
class Unit:
    asked: ControlUnit
    net: ControlNet
    slot: int
    type: str  # "auto" for a network that has none

    @property
    def type_index(self) -> int | None:
        return _UNION_TYPES.get(self.type) if self.net.shape.types else None

    @property
    def masked_level(self) -> float | None:
        """What an inpainting network takes for a pixel to repaint."""
        return None if self.type not in ("inpaint", "repaint") else 0 if self.net.shape.types else -1

    @property
    def _spares_negative(self) -> bool:
        return self.asked.mode == "control" or self.type == "shuffle"

    def is_on(self, step: int, steps: int) -> bool:
        return self.asked.strength > 0 and self.asked.start <= step / steps <= self.asked.end

    def control(self, *, guided: bool) -> Control:
        from sdcli.models.controlnet import Control

        return Control(self.net, self.slot, guided and self._spares_negative, self.type == "shuffle")

    def strengths(self, is_negative: Sequence[bool]) -> Floats:
        """Of each residual: for each of those rows if they differ, and otherwise for all."""
        fade = 1 if self.asked.mode == "balanced" else _FADE
        each = self.asked.strength * fade ** np.maximum(_UNFADED - np.arange(self.net.shape.residuals), 0)
        rows = np.logical_not(is_negative) if self._spares_negative else [1]
        return np.outer(rows, each).astype(np.float32)[:, None, :, None]


@dataclass(frozen=True)
class Controls:
    units: tuple[Unit, ...] = ()
    adapter: IpAdapter | None = None
    encoder: VisionEncoder | None = None

    def by_step(self, steps: int) -> list[tuple[Unit, ...]]:
        return [tuple(unit for unit in self.units if unit.is_on(step, steps)) for step in range(steps)]

    def addons(self) -> Iterator[tuple[str, Addon]]:
        """Each with the setting that names it."""
        yield from (("control_net", unit.net) for unit in self.units)
        if self.adapter and self.encoder:
            yield from (("ip_adapter", self.adapter), ("clip_vision", self.encoder))


def settle_controls(request: Request, model: Model, notify: Callable[[str], None]) -> Controls:
    if not (request.control_net or request.ip_adapter):  # most requests are spared the imports
        return Controls()
    from sdcli.models.addons import open_control_net, open_ip_adapter, open_vision_encoder

    nets = [open_control_net(source) for source in request.control_net]
    for net in nets:
        net.require_fit(model.architecture, model.name)
    is_for_unions = len(request.control_type) == 1 and any(net.shape.types for net in nets)
    units = tuple(
        Unit(asked, net, slot, _type_of(asked, net, is_for_unions, notify))
        for slot, (asked, net) in enumerate(zip(request.control_units, nets, strict=True))
    )
    if not request.ip_adapter:
        return Controls(units)
    adapter = open_ip_adapter(request.ip_adapter)
    adapter.require_fit(model.architecture, model.name)
    encoder = open_vision_encoder(request.clip_vision) if request.clip_vision else None
    return Controls(units, adapter, adapter.require_encoder(encoder))


def _type_of(asked: ControlUnit, net: ControlNet, is_for_unions: bool, notify: Callable[[str], None]) -> str:
    if not net.shape.types:
        if asked.type == "auto" or is_for_unions:
            return net.purpose or "auto"
        if asked.type not in ("inpaint", "shuffle"):
            raise RequestError(
                f"{net.label} is no Union network, so it cannot be told --control-type {asked.type}. "
                "Give auto, inpaint or shuffle."
            )
        return asked.type
    known = [name for name, index in _UNION_TYPES.items() if index < net.shape.types]
    chosen = "canny" if (asked.type, asked.preprocess) == ("auto", "canny") else asked.type
    if chosen == "auto":
        notify(f"{net.name} follows its hint better when --control-type says what it is: {', '.join(known)}.")
    elif chosen not in known:
        elsewhere = " The ProMax file has it." if chosen in _UNION_TYPES else ""
        raise RequestError(f"{net.label} has no type {chosen}. Choose from {', '.join(known)}.{elsewhere}")
    return chosen
