"""The failures that this layer raises."""

from sdcli.kernels.errors import Error


class ModelError(Error):
    """A model, LoRA or embedding is missing, damaged, or not of a kind that we run."""


class UnsupportedModel(ModelError):
    """A model that we know and do not run. The arguments are its label and its kind."""

    def __str__(self) -> str:
        return "{} is {}, which sdcli does not run".format(*self.args)
