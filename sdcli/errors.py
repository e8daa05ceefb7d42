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
    """A stage gave NaN or infinity."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about an unknown name, or nothing if no name is near."""
    by_folded = {name.casefold(): name for name in known}
    near = get_close_matches(typed[:100].casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[near[0]]}?" if near else ""
