"""Opening a file of tensors, whatever its extension says."""

import re
from pathlib import Path
from weakref import WeakValueDictionary

from sdcli.models.containers import gguf, safetensors
from sdcli.models.containers.contents import UNFINISHED, Contents, FormatError
from sdcli.models.containers.file import Stamp, WeightsFile, stamp
from sdcli.models.containers.holes import refuse_holes
from sdcli.models.errors import ModelError

EXTENSIONS = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")

_SCALES = re.compile(r"\b(?:scaled_fp8|scale_weight|weight_scale|comfy_quant|_quantization_metadata|quant_state|SCB)\b")
_ANY_SCALE = re.compile(r"\b(?!logit_scale|dora_scale)\w*scale\w*")
_NOT_WEIGHTS = {
    rb"\Z": "is empty: download it again",
    rb"\0{16}": f"is damaged: it starts with zeros. {UNFINISHED}",
    rb"version https://git-lfs": "is a Git LFS pointer, not the weights: fetch them with `git lfs pull`",
    rb"(?:\xef\xbb\xbf)?\s*<": "is a saved web page, not the weights: download the file itself",
    rb"\x89PNG|\xff\xd8\xff|RIFF": "is a picture, not a file of weights",
}
_open: WeakValueDictionary[tuple[Path, Stamp], Contents] = WeakValueDictionary()


def open_file(path: Path) -> Contents:
    """Reads the header. While the result is in use and the file unchanged, opening it again gives the same object."""
    try:
        if not path.is_file():
            raise FormatError("is not a file" if path.exists() else "does not exist")
        if (contents := _open.get((path, stamp(path)))) is None:
            contents = _read(file := WeightsFile(path))
            if stamp(path) != file.stamp:  # safetensors opens it again, by name
                raise FormatError("is still being written")
            refuse_holes(contents)
            _refuse_scales(contents)
            _open[path, file.stamp] = contents
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    except FormatError as error:
        raise ModelError(f"{path} {error}") from None
    return contents


def _refuse_scales(contents: Contents) -> None:
    """Scaled weights would be read as if unscaled. Tools name the scales differently, so beside FP8 any counts."""
    names, fp8 = "\n".join(contents.tensors), any(t.format.startswith("F8") for t in contents.tensors.values())
    if scale := _SCALES.search("\n".join([names, *contents.metadata])) or (fp8 and _ANY_SCALE.search(names)):
        raise FormatError(f"has weights with separate scales ({scale[0]}), which sdcli does not apply")


def _read(file: WeightsFile) -> Contents:
    start = file.data[:256]
    if start.startswith(gguf.MAGIC):
        return gguf.read(file)
    if start[8:9] == b"{" and b"\0" in start[:8]:
        return safetensors.read(file)
    from sdcli.models.containers import pytorch  # few models need its imports

    if start.startswith((pytorch.ZIP_MAGIC, pytorch.LEGACY_MAGIC)):
        return pytorch.read(file)
    mistakes = (mistake for pattern, mistake in _NOT_WEIGHTS.items() if re.match(pattern, start))
    raise FormatError(next(mistakes, "is not a safetensors, GGUF or PyTorch file"))
