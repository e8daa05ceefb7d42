"""What to make. A Request is checked when it is built, and knows nothing of the model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, Literal, Self, get_args, get_origin

from sdcli.errors import RequestError, suggestion
from sdcli.prompts.syntax import parse
from sdcli.sampling.names import sampler_named, scheduler_named

ConvMethod = Literal["auto", "im2col", "direct", "implicit"]
Emphasis = Literal["original", "no_norm"]
Rng = Literal["cuda", "cpu"]

MIN_SIDE, MAX_SIDE = 64, 8192
MAX_PROMPT = 20_000  # characters
SEEDS, RANDOM_SEEDS = 2**64, 2**32

_RANGES: Mapping[str, tuple[float, float]] = {
    **dict.fromkeys(["width", "height", "hires_width", "hires_height"], (MIN_SIDE, MAX_SIDE)),
    "steps": (1, 1000), "hires_steps": (1, 1000), "cfg_scale": (0, 100), "cfg_rescale": (0, 1), "clip_skip": (1, 32),
    "seed": (0, SEEDS - 1), "batch_count": (1, 100_000), "strength": (0, 1), "hires_scale": (1, 8),
    "hires_denoising_strength": (0.01, 1),
}  # fmt: skip
# Other tools' ways to ask for the default.
_DEFAULT_SPELLINGS = {"seed": -1, "clip_skip": -1, "hires_steps": 0, "hires_width": 0, "hires_height": 0}
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", Path: "a file's path"}


@dataclass(frozen=True, kw_only=True)
class Request:
    """The fields are the long options of `sdcli txt2img` and `img2img`. None leaves a choice to the model."""

    prompt: str = ""
    negative_prompt: str = ""
    clip_skip: int | None = None
    emphasis: Emphasis = "original"
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    cfg_scale: float | None = None
    cfg_rescale: float = 0.0
    sampler: str | None = None
    scheduler: str | None = None
    seed: int | None = None
    batch_count: int = 1
    rng: Rng = "cuda"
    circular: bool = False
    hires: bool = False
    hires_scale: float = 2.0
    hires_width: int | None = None
    hires_height: int | None = None
    hires_steps: int | None = None
    hires_denoising_strength: float = 0.7
    init_img: Path | None = None
    mask: Path | None = None
    strength: float = 0.75
    conv_method: ConvMethod = "auto"
    vae_conv_method: ConvMethod | None = None

    def __post_init__(self) -> None:
        values = {name: checked(name, value) for name, value in vars(self).items()}
        if values["sampler"] is not None:
            values["sampler"], joined = sampler_named(values["sampler"])
            values["scheduler"] = values["scheduler"] or joined
        if values["scheduler"] is not None:
            values["scheduler"] = scheduler_named(values["scheduler"])
        vars(self).update(values)

        parse(self.prompt)
        if parse(self.negative_prompt).loras:
            raise RequestError("A LoRA changes the whole model, so its tag belongs in the prompt, not the negative.")
        if self.mask is not None and self.init_img is None:
            raise RequestError("A mask needs a picture to repaint (init_img).")
        if self.hires and self.init_img is not None:
            raise RequestError("hires cannot go with an input picture. Ask for a larger width and height instead.")

    def single(self, index: int) -> Self:
        """The request that makes one of this request's pictures alone."""
        return replace(self, batch_count=1, seed=None if self.seed is None else (self.seed + index) % SEEDS)


def request_from(asked: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Request:
    """Settings over defaults, such as a picture's or a batch's. A setting that would have no effect is an error."""
    settings = dict(defaults or {})
    if "sampler" in asked and sampler_named(asked["sampler"])[1]:
        settings.pop("scheduler", None)
    if "hires_scale" in asked:
        settings |= {"hires_width": None, "hires_height": None}
    request = Request(**{**settings, **asked})
    check_effect(asked, [request])
    return request


def check_effect(asked: Mapping[str, Any], requests: Sequence[Request]) -> None:
    for name in asked:
        if name.startswith("hires_") and "hires" not in asked and not any(request.hires for request in requests):
            raise RequestError(f"--{name.replace('_', '-')} has no effect without --hires.")
        if name == "strength" and not any(request.init_img for request in requests):
            raise RequestError("strength has no effect without a picture to repaint (init_img).")


@cache
def _accepted() -> dict[str, tuple[Any, ...]]:
    """Each field's types, or its literal values."""
    return {
        field.name: tuple(
            option
            for part in get_args(field.type) or [field.type]
            for option in (get_args(part) if get_origin(part) is Literal else [part])
        )
        for field in fields(Request)
    }


def checked(name: str, value: object) -> Any:
    """One setting, from any source, as its field holds it."""
    if name not in _accepted():
        raise RequestError(f"There is no setting {name[:80]!r}.{suggestion(name, _accepted())}")
    accepted = _accepted()[name]
    kind = accepted[0]
    if NoneType in accepted and (value is None or value == _DEFAULT_SPELLINGS.get(name)):
        return None
    if isinstance(kind, str):
        if isinstance(value, str) and value in accepted:
            return value
        wanted = "one of " + ", ".join(option for option in accepted if option is not NoneType)
    elif kind is str and isinstance(value, str):
        return _text(name, value)
    elif kind is Path and isinstance(value, str | os.PathLike) and value != "" and "\0" not in os.fspath(value):
        return Path(value)
    elif kind is bool and isinstance(value, bool):
        return value
    elif name in _RANGES:
        low, high = _RANGES[name]
        if _is_number(value, kind) and low <= value <= high:  # type: ignore[operator]
            return kind(value)
        wanted = f"{_KINDS[kind]} from {low} to {high}"
    else:
        wanted = _KINDS[kind]
    raise RequestError(f"{name} must be {wanted}, not {repr(value)[:80]}.")


def _is_number(value: object, kind: type) -> bool:
    if isinstance(value, float):
        return kind is float or (value.is_integer() and value <= 2**53)  # data frames write 20 as 20.0
    return hasattr(value, "__index__") and not isinstance(value, bool)


def _text(name: str, value: str) -> str:
    if len(value) > MAX_PROMPT:
        raise RequestError(f"{name} has {len(value):,} characters, and the limit is {MAX_PROMPT:,}.")
    try:
        return value.encode(errors="surrogateescape").decode()  # an ASCII locale passes UTF-8 arguments as escapes
    except UnicodeError:
        raise RequestError(f"{name} is not valid UTF-8 text.") from None
