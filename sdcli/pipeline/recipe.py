"""Which steps a request takes."""

from collections.abc import Iterator

from sdcli.pipeline.job import Step
from sdcli.pipeline.settle import Settled
from sdcli.pipeline.steps.image import EnlargeLatent, Paste, ToImage
from sdcli.pipeline.steps.sample import Sample
from sdcli.pipeline.steps.text import EncodeText
from sdcli.pipeline.steps.vae import Decode, Encode, EncodeUnmasked


def steps_for(settled: Settled) -> Iterator[Step]:
    """The names are those of the stages, in plans and in progress."""
    first, second, picture, mask = settled.first, settled.second, settled.picture, settled.mask
    yield EncodeText("text", first, second)
    if first.model.inpaints:
        yield EncodeUnmasked("encode", first, mask)
    if picture is not None:
        yield Encode("encode", first, mask)
    yield Sample("sampling", first)
    if second is not None:
        yield EnlargeLatent(second.cells, second.uncropped)
        if second.model.inpaints:
            yield EncodeUnmasked("hires_encode", second)
        yield Sample("hires", second)
    yield Decode("decode", second or first)
    yield ToImage((second or first).size)
    if picture is not None:
        yield Paste(picture, mask)
