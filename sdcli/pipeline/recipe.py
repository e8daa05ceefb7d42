"""Which steps a request takes. The names are those of the stages, in plans and in progress."""

from collections.abc import Callable, Iterator

from sdcli.models.upscaler import Upscaler
from sdcli.pipeline.job import Step
from sdcli.pipeline.settle import Pass, Settled
from sdcli.pipeline.steps.control import control_steps
from sdcli.pipeline.steps.image import ClearMasked, EnlargeLatent, Paste
from sdcli.pipeline.steps.sample import Sample
from sdcli.pipeline.steps.text import EncodeText
from sdcli.pipeline.steps.upscale import Resize, Upscale
from sdcli.pipeline.steps.vae import Decode, Encode, EncodeUnmasked

_MOST_UPSCALES = 3  # between the passes, as in webui


def steps_for(settled: Settled, upscalers: Callable[[str], Upscaler]) -> Iterator[Step]:
    request, first, second, repainting = settled.request, settled.first, settled.second, settled.repainting
    draws = not settled.is_idle or second is not None
    if draws:
        yield EncodeText("text", first, second if second and second.model is first.model else None)
        yield from control_steps(settled)
        yield from _first_pass(settled)
        if second is not None:
            yield from _second_pass(settled, second, upscalers)
        yield Decode("decode", second or first)
    if repainting:
        yield Paste(repainting, is_idle=not draws)
    if request.upscale_model:
        yield Upscale("upscale", upscalers(request.upscale_model), settled.size, request, request.circular)


def _first_pass(settled: Settled) -> Iterator[Step]:
    first, repainting = settled.first, settled.repainting
    mask = repainting.mask if repainting else None
    if settled.is_idle:  # the second pass starts from the input
        yield from [Encode("encode", first)] if first.request.hires_upscaler == "latent" else []
        return
    if first.model.inpaints:
        yield EncodeUnmasked("encode", first, mask)
    if repainting:
        yield Encode("encode", first, mask)
    if mask and first.request.masked_content in ("noise", "nothing"):
        yield ClearMasked(first.request.rng if first.request.masked_content == "noise" else None)
    yield Sample("sampling", first)


def _second_pass(settled: Settled, second: Pass, upscalers: Callable[[str], Upscaler]) -> Iterator[Step]:
    request, first = settled.request, settled.first
    if request.hires_upscaler == "latent":
        yield EnlargeLatent(second.cells, second.uncropped)
    else:
        if not settled.is_idle:
            yield Decode("first_decode", first)
        if source := request.upscalers.get("hires_upscaler"):
            yield from _upscales(upscalers(source), first, second.uncropped or second.size)
        yield Resize(second.size, second.uncropped)
        yield Encode("hires_encode", second)
    if second.model.inpaints:
        yield EncodeUnmasked("hires_encode", second)
    if second.model is not first.model:
        yield EncodeText("hires_text", second)
    yield Sample("hires", second)


def _upscales(upscaler: Upscaler, first: Pass, goal: tuple[int, int]) -> Iterator[Step]:
    """Until the picture is large enough."""
    size, request = first.size, first.request
    for number in range(1, _MOST_UPSCALES + 1):
        yield (step := Upscale(f"hires_upscale{number}".removesuffix("1"), upscaler, size, request, request.circular))
        size = step.result_size
        if upscaler.scale == 1 or (size[0] >= goal[0] and size[1] >= goal[1]):
            return
