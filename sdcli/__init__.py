"""A command-line Stable Diffusion engine on its own CUDA kernels. docs/python.md describes the names below."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "Cancelled", "Device", "Engine", "Error", "NoticeEvent", "Outcome", "Picture", "ProgressEvent", "Report",
    "Request", "Result", "UpscaleEngine", "Upscaled", "load", "load_upscaler",
]  # fmt: skip

# In a checkout, `kernels` and `models` are symbolic links to the folders beside this one. Git for Windows writes files.
if os.path.isfile(os.path.join(__path__[0], "kernels")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from sdcli.errors import Cancelled
    from sdcli.kernels.errors import Error
    from sdcli.pipeline.device import Device
    from sdcli.pipeline.drawing import Outcome
    from sdcli.pipeline.engine import Engine, Result
    from sdcli.pipeline.events import NoticeEvent, ProgressEvent
    from sdcli.pipeline.picture import Picture
    from sdcli.pipeline.report import Report
    from sdcli.pipeline.startup import load, load_upscaler
    from sdcli.pipeline.upscaling import Upscaled, UpscaleEngine
    from sdcli.request import Request
else:
    _HOMES = {
        "Engine": "pipeline.engine", "Result": "pipeline.engine", "load": "pipeline.startup", "Picture": "pipeline.picture",
        "Report": "pipeline.report", "Error": "kernels.errors", "Request": "request", "Cancelled": "errors",
        "Device": "pipeline.device", "NoticeEvent": "pipeline.events", "ProgressEvent": "pipeline.events",
        "load_upscaler": "pipeline.startup", "UpscaleEngine": "pipeline.upscaling", "Upscaled": "pipeline.upscaling",
        "Outcome": "pipeline.drawing",
    }  # fmt: skip

    def __getattr__(name: str) -> object:
        """Imports on first use, so that `sdcli --help` needs no NumPy."""
        if name not in _HOMES:
            raise AttributeError(f"module 'sdcli' has no attribute {name!r}")
        return getattr(import_module(f"sdcli.{_HOMES[name]}"), name)
