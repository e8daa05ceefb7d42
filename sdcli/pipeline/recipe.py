"""Which steps a request takes."""

from collections.abc import Iterator

from sdcli.pipeline.job import Step
from sdcli.pipeline.settle import Settled
from sdcli.pipeline.steps.image import ClearMasked, EnlargeLatent, Paste, ToImage
from sdcli.pipeline.steps.sample import Sample
from sdcli.pipeline.steps.text import EncodeText
from sdcli.pipeline.steps.vae import Decode, Encode, EncodeUnmasked


def steps_for(settled: Settled) -> Iterator[Step]:
    """The names are those of the stages, in plans and in progress."""
    first, second, repainting = settled.first, settled.second, settled.repainting
    mask = repainting.mask if repainting else None
    yield EncodeText("text", first, second)
    if first.model.inpaints:
        yield EncodeUnmasked("encode", first, mask)
    if repainting:
        yield Encode("encode", first, mask)
    if mask and first.request.masked_content in ("noise", "nothing"):
        yield ClearMasked(first.request.rng if first.request.masked_content == "noise" else None)
    yield Sample("sampling", first)
    if second is not None:
        yield EnlargeLatent(second.cells, second.uncropped)
        if second.model.inpaints:
            yield EncodeUnmasked("hires_encode", second)
        yield Sample("hires", second)
    yield Decode("decode", second or first)
    yield ToImage((second or first).size)
    if repainting:
        yield Paste(repainting)
