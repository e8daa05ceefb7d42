"""What to make. A Request is checked when it is built, and knows nothing of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from sdcli.errors import RequestError, suggestion
from sdcli.sampling.names import sampler_named
from sdcli.settings.control import ControlSettings
from sdcli.settings.declare import settings_of
from sdcli.settings.hires import HiresSettings
from sdcli.settings.noise import NoiseSettings
from sdcli.settings.prompt import PromptSettings
from sdcli.settings.repaint import RepaintSettings
from sdcli.settings.sampling import SEEDS, SamplingSettings
from sdcli.settings.speed import SpeedSettings
from sdcli.settings.upscale import UpscaleSettings


@dataclass(frozen=True, kw_only=True)  # --help lists the groups from the last to the first
class Request(
    SpeedSettings,
    ControlSettings,
    RepaintSettings,
    UpscaleSettings,
    HiresSettings,
    NoiseSettings,
    SamplingSettings,
    PromptSettings,
):
    """The fields are the long options of `sdcli txt2img` and `img2img`. None leaves a choice to the model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hires and (self.mask is not None or self.outpaint):
            raise RequestError(
                "--hires would redraw what a mask or --outpaint keeps. Use --only-masked, or enlarge with --upscale-model."
            )
        # Defaults are read from the class. A dict of all fields takes 1.6 KB, and a batch holds up to a million.
        own = {name: value for name, value in vars(self).items() if value is not SETTINGS[name].default}
        object.__setattr__(self, "__dict__", own)

    @property
    def prompts(self) -> tuple[str, ...]:
        """The first pass's, and the second's if it has its own."""
        return (self.prompt, self.hires_prompt) if self.hires and self.hires_prompt else (self.prompt,)

    @property
    def upscalers(self) -> dict[str, str]:
        """The files in use, by their settings' names."""
        between = self.hires and self.hires_upscaler not in SETTINGS["hires_upscaler"].words
        files = {"hires_upscaler": self.hires_upscaler if between else None, "upscale_model": self.upscale_model}
        return {name: file for name, file in files.items() if file}

    def single(self, index: int) -> Self:
        """The request that makes one of this request's pictures alone. Variations share their seed."""
        if (index, self.batch_count) == (0, 1):
            return self
        counted = "subseed" if self.subseed_strength else "seed"
        first = getattr(self, counted)
        changes: dict[str, Any] = {counted: None if first is None else (first + index) % SEEDS}
        return replace(self, batch_count=1, **changes)


SETTINGS = settings_of(Request)
PROMPTS = [name for name in SETTINGS if name.endswith("prompt")]
PROMPTS_AND_SEEDS = {*PROMPTS, "seed", "subseed", "batch_count"}  # in which requests differ that are otherwise alike


def checked(name: str, value: object) -> Any:
    """One setting, from any source, as its field holds it."""
    if name not in SETTINGS:
        raise RequestError(f"There is no setting {name[:80]!r}.{suggestion(name, SETTINGS)}")
    return SETTINGS[name].check(value)


def request_from(asked: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Request:
    """Settings over defaults, such as a picture's or a batch's. A setting that would have no effect is an error."""
    usual = not_overruled(defaults or {}, asked)
    given = {**usual, **asked}
    # These two fail where they cannot apply, so as defaults they give way.
    if not SETTINGS["only_masked"].has_effect(given):
        usual.pop("only_masked", None)
    if given.get("mask") is not None or given.get("outpaint"):
        usual.pop("hires", None)
    request = Request(**usual | dict(asked))
    check_effect(asked, [request])
    return request


def not_overruled(defaults: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that would undo another setting that is asked for."""
    undoing = {
        "scheduler": asked.get("sampler") and sampler_named(asked["sampler"])[1],
        "hires_scheduler": "hires_sampler" in asked,
        **dict.fromkeys(["canny", "control_preprocess"], asked.get("canny") or "control_preprocess" in asked),
        **dict.fromkeys(["hires_width", "hires_height"], "hires_scale" in asked),
    }
    return {name: value for name, value in defaults.items() if not undoing.get(name)}


def check_effect(asked: Mapping[str, Any], requests: Sequence[Request]) -> None:
    for name in asked:
        setting, needed = SETTINGS[name], SETTINGS[name].needs
        if needed and needed not in asked and not any(setting.has_effect(vars(request)) for request in requests):
            raise RequestError(f"{setting.flag} has no effect without {SETTINGS[needed].flag}.")
