"""The training configuration that may lie beside a single file, as NAME.yaml."""

import os
from collections.abc import Sequence

from sdcli.models.containers.file import WeightsFile
from sdcli.models.errors import ModelError
from sdcli.models.settings import Prediction

_MAX_BYTES = 1 << 16  # the published ones take 2 to 4 KiB


def yaml_prediction(files: Sequence[WeightsFile]) -> Prediction | None:
    """None if there is no such file, or it configures no model."""
    if len(files) != 1 or not os.path.isfile(path := files[0].path.with_suffix(".yaml")):
        return None
    import yaml  # few models have one

    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ModelError(f"cannot read {path}: it is past the limit of {_MAX_BYTES} bytes")
        parameters = _at(yaml.load(path.read_bytes(), yaml.BaseLoader), "model.params")  # this loader makes only text
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {' '.join(str(error).split()):.200}") from None
    if not parameters:
        return None
    scaling = _at(parameters, "denoiser_config.params.scaling_config.target")
    scales_for_v = isinstance(scaling, str) and scaling.endswith(".VScaling")
    return "v" if scales_for_v or _at(parameters, "parameterization") == "v" else "eps"


def _at(tree: object, path: str) -> object:
    for key in path.split("."):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree
