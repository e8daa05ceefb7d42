from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from sdcli.errors import RequestError
from sdcli.settings.declare import Group, InputPicture, Setting

MAX_CONTROLS = 8
PICTURE_OF = {"control_net": "control_image", "ip_adapter": "ip_adapter_image"}
STRENGTH_OF = {"control_net": "control_strength", "ip_adapter": "ip_adapter_strength"}
Preprocess = Literal["none", "canny", "invert"]
ControlMode = Literal["balanced", "prompt", "control"]
ControlType = Literal[
    "auto", "pose", "depth", "scribble", "softedge", "canny", "lineart", "mlsd", "normal", "segmentation", "tile",
    "repaint", "inpaint", "shuffle",
]  # fmt: skip

_Control = partial(Setting, needs="control_net")
_Adapter = partial(Setting, needs="ip_adapter")


class ControlUnit(NamedTuple):
    """One network's value of each setting, which is named `control_` and the field."""

    net: str
    image: InputPicture
    strength: float = 1.0
    start: float = 0.0
    end: float = 1.0
    preprocess: Preprocess = "none"
    type: ControlType = "auto"
    mode: ControlMode = "balanced"


@dataclass(frozen=True, kw_only=True)
class ControlSettings(Group):
    title = "Control"

    control_net: Annotated[
        tuple[str, ...],
        Setting(
            "A ControlNet: a file, a folder, a Hugging Face id or demo. The nth value of each option below goes with "
            "the nth network, and a single value serves all.",
            names="model",
            holds="controlnet",
            built_in=["demo"],
        ),
    ] = ()
    control_image: Annotated[tuple[InputPicture, ...], _Control("Its hint, such as a pose.", names="picture")] = ()
    control_strength: Annotated[tuple[float, ...], _Control("0 turns it off. Default: 1.", range=(0, 10))] = ()
    control_start: Annotated[tuple[float, ...], _Control("As a share of the steps. Default: 0.", range=(0, 1))] = ()
    control_end: Annotated[tuple[float, ...], _Control("As a share of the steps. Default: 1.", range=(0, 1))] = ()
    control_preprocess: Annotated[
        tuple[Preprocess, ...],
        _Control(
            "canny finds the picture's edges; invert makes dark lines white. Default: none.", typer={"metavar": "HOW"}
        ),
    ] = ()
    canny: Annotated[bool, _Control("Short for --control-preprocess canny.", recorded=False)] = False
    control_type: Annotated[
        tuple[ControlType, ...],
        _Control(
            "What the hint is, for a Union network: pose, depth, scribble, softedge, canny, lineart, mlsd, normal, "
            "segmentation, tile or repaint. For other networks, inpaint or shuffle. Default: auto.",
            typer={"metavar": "TYPE"},
        ),
    ] = ()
    control_mode: Annotated[
        tuple[ControlMode, ...],
        _Control("Which counts for more: prompt or control. Default: balanced.", typer={"metavar": "MODE"}),
    ] = ()

    ip_adapter: Annotated[str | None, Setting("An IP-Adapter, base or Plus.", names="model", holds="ip_adapter")] = None
    ip_adapter_image: Annotated[InputPicture | None, _Adapter("Its reference picture.", names="picture")] = None
    ip_adapter_strength: Annotated[float, _Adapter("0 turns it off.", range=(-1, 10))] = 1.0
    clip_vision: Annotated[
        str | None,
        _Adapter("Its CLIP vision encoder.", ["--clip-vision", "--clip_vision"], names="model", holds="clip_vision"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.canny:
            if set(self.control_preprocess) - {"canny"}:
                raise RequestError("--canny serves all networks. Give each its own --control-preprocess instead.")
            vars(self).update(canny=False, control_preprocess=("canny",))
        for network, picture in PICTURE_OF.items():
            self._check_pair(network, picture)
        if not (count := len(self.control_net)):
            return
        if count > MAX_CONTROLS:
            raise RequestError(f"There are {count} ControlNets, and the limit is {MAX_CONTROLS}.")
        for field in ControlUnit._fields:
            if (given := len(getattr(self, f"control_{field}"))) not in (0, 1, count):
                fitting = f"{count}, or one for all" if count > 1 else "one, or repeat --control-net too"
                raise RequestError(f"--control-{field} has {given} values, and --control-net {count}. Give {fitting}.")
        for unit in self.control_units:
            if unit.start > unit.end:
                raise RequestError(f"--control-start {unit.start:g} is after --control-end {unit.end:g}.")

    def _check_pair(self, network: str, picture: str) -> None:
        flags = [self._settings[name].flag for name in (network, picture)]
        if getattr(self, network) and not getattr(self, picture):
            raise RequestError("{} needs its picture. Give {}.".format(*flags))
        if getattr(self, picture) and not getattr(self, network):
            raise RequestError("{1} needs its network. Give {0}.".format(*flags))

    @property
    def control_units(self) -> list[ControlUnit]:
        lists = {field: values for field in ControlUnit._fields if (values := getattr(self, f"control_{field}"))}
        return [
            ControlUnit(**{field: values[index % len(values)] for field, values in lists.items()})
            for index in range(len(self.control_net))
        ]

    def control_defaults(self) -> dict[str, Any]:
        """For the lists that are empty."""
        defaults = ControlUnit._field_defaults.items() if self.control_net else ()
        return {f"control_{field}": (value,) for field, value in defaults if not getattr(self, f"control_{field}")}
