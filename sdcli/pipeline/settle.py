"""A request with nothing left open: the model's defaults filled in, prompts tokenized, input pictures read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sdcli.errors import RequestError
from sdcli.models.containers.file import WeightsFile
from sdcli.models.model import Model
from sdcli.pipeline.choices import with_seeds
from sdcli.pipeline.controls import Controls, Unit, settle_controls
from sdcli.pipeline.repainting import Repainting, read_repainting
from sdcli.prompts.chunks import PromptReader
from sdcli.prompts.editing import Clock
from sdcli.prompts.guidance import Guidance, GuidanceReader
from sdcli.request import SETTINGS, Request, checked
from sdcli.sampling.names import sampler_named, scheduler_named, usual_scheduler
from sdcli.sampling.schedules import ALIGNED_SD, ALIGNED_SDXL, NoiseLevels, Schedule
from sdcli.sampling.traits import TRAITS
from sdcli.settings.sampling import sized

if TYPE_CHECKING:
    from sdcli.models.ip_adapter import IpAdapter

_LCM_LEVELS = 50
_noise_levels = cache(NoiseLevels)


@dataclass(frozen=True)
class Pass:
    """One run of the sampler, with all that its steps need."""

    model: Model
    request: Request  # for the settings that the passes share
    size: tuple[int, int]  # width and height, as asked for
    levels: NoiseLevels
    schedule: Callable[[], Schedule]  # not worked out for a request that is only checked
    sampler: str
    cfg_scale: float
    guidance: Guidance
    controls: Controls
    uncropped: tuple[int, int] | None = None  # a second pass starts from the middle of a picture of this size

    @property
    def cells(self) -> tuple[int, int]:
        """The latent's height and width."""
        return -(-self.size[1] // 8), -(-self.size[0] // 8)

    @property
    def canvas(self) -> tuple[int, int]:
        """Height and width as the networks see them: the next multiples of 8."""
        return 8 * self.cells[0], 8 * self.cells[1]

    @cached_property
    def units_by_step(self) -> list[tuple[Unit, ...]]:
        """The ControlNets that are on."""
        return self.controls.by_step(len(self.schedule().sigmas) - 1)

    def uses(self, unit: Unit) -> bool:
        return any(unit in units for units in self.units_by_step)

    @property
    def adapter(self) -> IpAdapter | None:
        return self.controls.adapter if self.request.ip_adapter_strength else None


@dataclass(frozen=True)
class Settled:
    request: Request  # with the defaults written out
    first: Pass
    second: Pass | None
    embeddings: Sequence[WeightsFile]
    repainting: Repainting | None

    @property
    def size(self) -> tuple[int, int]:
        """Of the finished picture, before any upscaler."""
        if self.second:
            return self.second.size
        return self.repainting.original.size if self.repainting else self.first.size

    @property
    def is_idle(self) -> bool:
        """Nothing of the input is to be repainted."""
        return self.repainting is not None and (self.request.strength == 0 or self.repainting.is_unmarked)


def settle(
    request: Request,
    model: Model,
    reader: PromptReader,
    notify: Callable[[str], None],
    repainting: Repainting | None = None,
    second_model: Model | None = None,
) -> Settled:
    """`repainting` is the request's input, if it has been read already. `second_model` has the hires prompt's LoRAs."""
    usual = model.settings
    steps = checked("steps", request.steps or usual.steps or 20)  # a model's settings come from its file
    sampling = _sampling(request, model, steps, notify)
    second_sampling = _second_sampling(request, model, request.hires_steps or steps) if request.hires else None
    if second_sampling and request.hires_sampler:  # the first pass's settings no longer say that they were defaults
        written: dict[str, Any] = {f"hires_{name}": value for name, value in second_sampling._asdict().items()}
        request = replace(request, **written)

    repainting = repainting or read_repainting(request, usual.size, notify)
    size = repainting.picture.size if repainting else (request.width or usual.size, request.height or usual.size)

    request = replace(with_seeds(request), width=size[0], height=size[1], steps=steps, **sampling._asdict())
    controls = settle_controls(request, model, notify)
    request = replace(request, **request.control_defaults()) if request.control_net else request
    levels = _noise_levels(usual.zero_snr, ALIGNED_SDXL if model.family.name == "sdxl" else ALIGNED_SD)
    readers = {each: GuidanceReader(each, reader, notify) for each in (model, second_model or model)}

    def guidance(of: Model, prompt: str, how: _Sampling, steps: int, earlier_calls: int = 0) -> Guidance:
        traits = TRAITS[how.sampler]
        clock, negative = Clock(steps * traits.calls, earlier_calls), request.negative_prompt
        return readers[of].read(prompt, negative, how.cfg_scale, clock, needs_negative=traits.needs_negative)

    sampler, scheduler, cfg_scale = sampling
    schedule = partial(levels.for_run, sampler, scheduler, steps, request.strength if repainting else None)
    guided = guidance(model, request.prompt, sampling, steps)
    first = Pass(model, request, size, levels, schedule, sampler, cfg_scale, guided, controls)
    second = None
    if second_sampling:
        larger = sized(size, request.hires_width, request.hires_height, "The second pass", request.hires_scale)
        if (request.hires_width or request.hires_height) and request.hires_scale != SETTINGS["hires_scale"].default:
            notify("--hires-scale has no effect, since the second pass's size is given.")
        uncropped = None
        if request.hires_sizing == "webui":
            larger, uncropped = _as_webui(size, request.hires_width, request.hires_height, request.hires_scale)
        first_calls, (sampler, scheduler, cfg_scale) = steps * TRAITS[sampler].calls, second_sampling
        model, steps, strength = second_model or model, request.hires_steps or steps, request.hires_denoising_strength
        schedule = partial(levels.for_second_pass, sampler, scheduler, steps, strength)
        guided = guidance(model, request.prompts[-1], second_sampling, steps, first_calls)
        second = Pass(model, request, larger, levels, schedule, sampler, cfg_scale, guided, controls, uncropped)
    if request.circular and any(side % 8 for side in (*size, *(second or first).size)):
        raise RequestError("A picture that tiles needs sides that are multiples of 8.")
    embeddings = dict.fromkeys(file for each in readers.values() for file in each.embeddings)
    return Settled(request, first, second, [*embeddings], repainting)


class _Sampling(NamedTuple):
    sampler: str
    scheduler: str | None
    cfg_scale: float


def _sampling(request: Request, model: Model, steps: int, notify: Callable[[str], None]) -> _Sampling:
    """What the request asks for, or else what the model does, or else the sampler."""
    usual = model.settings
    sampler, _ = sampler_named(request.sampler or usual.sampler or ("euler" if usual.zero_snr else "dpm++2m"))
    if scheduler := usual_scheduler(sampler, zero_snr=usual.zero_snr):
        scheduler = scheduler_named(request.scheduler or usual.scheduler or scheduler)
    elif request.scheduler:
        notify(f"The {request.scheduler} schedule has no effect, since {sampler} has levels of its own, as in webui.")
    if scheduler == "lcm" and steps > _LCM_LEVELS:
        raise RequestError(f"The lcm schedule has {_LCM_LEVELS} levels, so it cannot take more steps than that.")
    if request.eta is not None and TRAITS[sampler].eta is None:
        notify(f"--eta has no effect with {sampler}.")
    cfg_scale = (usual.cfg_scale or TRAITS[sampler].cfg_scale) if request.cfg_scale is None else request.cfg_scale
    if cfg_scale == 0:
        notify("A CFG scale of 0 is read as 1, which turns guidance off.")
    return _Sampling(sampler, scheduler, cfg_scale or 1.0)


def _second_sampling(request: Request, model: Model, steps: int) -> _Sampling:
    """What the second pass leaves open is as the first was asked for."""
    sampler, named = sampler_named(request.hires_sampler) if request.hires_sampler else (request.sampler, None)
    scheduler = request.hires_scheduler or named or request.scheduler
    cfg_scale = request.cfg_scale if request.hires_cfg_scale is None else request.hires_cfg_scale
    own = replace(request, sampler=sampler, scheduler=scheduler, cfg_scale=cfg_scale)
    return _sampling(own, model, steps, lambda notice_of_the_first_pass: None)


def _as_webui(
    size: tuple[int, int], width: int | None, height: int | None, scale: float
) -> tuple[tuple[int, int], tuple[int, int]]:
    """A second pass's size, and that of the enlarged picture whose middle it is. Both are whole latent cells."""
    wide, high = int(size[0] * scale), int(size[1] * scale)
    if width and width * size[1] > (height or 0) * size[0]:
        wide, high = width, width * size[1] // size[0]
    elif height:
        wide, high = height * size[0] // size[1], height
    cut = wide - (width or wide), high - (height or high)
    return (8 * (wide // 8 - cut[0] // 8), 8 * (high // 8 - cut[1] // 8)), (wide // 8 * 8, high // 8 * 8)
