"""The failure that this layer raises."""

from sdcli.kernels.errors import Error


class ModelError(Error):
    """A model, LoRA or embedding is missing, damaged, or not of a kind that we run."""
