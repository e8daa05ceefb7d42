"""The product's expected failures."""

from collections.abc import Iterable
from difflib import get_close_matches

from sdcli.kernels.errors import Error

OUT_OF_MEMORY = "This machine ran out of memory. Ask for a smaller picture, or close other programs."


class RequestError(Error):
    """A setting is wrong, whatever the model and the machine."""


class FileError(Error):
    """A picture, job file or folder cannot be read or written."""


class NumericError(Error):
    def __init__(self, stage: str, low_precision: bool) -> None:
        self.stage = stage
        self.low_precision = low_precision  # it summed in fp16 or multiplied in int8, which may be the cause

    def __str__(self) -> str:
        return (
            f"The {self.stage} stage gave NaN or infinity, so no picture was made. "
            "The model or a LoRA may be damaged, or a weight far too large."
        )


class Cancelled(Error):
    """A listener raises it to stop a job."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about an unknown name, or nothing if no name is near."""
    by_folded = {name.casefold(): name for name in known}
    near = get_close_matches(typed[:100].casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[near[0]]}?" if near else ""
