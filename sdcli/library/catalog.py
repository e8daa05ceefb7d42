"""What each file under a folder is. Its header is read once, and the answer kept until the file changes."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from sdcli import __version__
from sdcli.errors import FileError
from sdcli.files import atomic_write
from sdcli.kernels.cache import cache_folder
from sdcli.library.kinds import Kind

_KINDS: dict[str, Kind] = {  # by what `sdcli inspect` calls them
    "a LoRA": "lora", "a textual inversion embedding": "embedding", "a VAE": "vae", "an upscaler": "upscaler",
    "a text encoder": "text_encoder", "a second text encoder": "text_encoder", "a ControlNet": "controlnet",
    "an IP-Adapter": "ip_adapter", "a CLIP vision encoder": "clip_vision",
}  # fmt: skip


class Facts(NamedTuple):
    kind: Kind
    family: str | None = None
    remark: str | None = None  # what is wrong with a damaged file, or what another file is


class Catalog:
    def __init__(self, folder: Path) -> None:
        key = sha256(ascii((__version__, os.path.abspath(folder))).encode()).hexdigest()[:32]
        self._file = cache_folder() / "library" / key
        self._known: dict[str, tuple[Any, Facts]] | None = None

    def facts(self, paths: Iterable[str], on_read: Callable[[], object] = lambda: None) -> list[Facts]:
        if self._known is None:
            self._known = self._stored()
        known, found, has_news = self._known, [], False
        try:
            for path in paths:
                if (stamp := _stamp(path)) != known.get(path, [False])[0]:
                    known[path], has_news = (stamp, _read(path)), True
                    on_read()
                found.append(known[path][1])
        finally:  # an interrupted listing keeps what it has learnt
            if has_news:
                with suppress(FileError), atomic_write(self._file, overwrite=True) as file:
                    file.write(json.dumps(known).encode())
        return found

    def _stored(self) -> dict[str, tuple[Any, Facts]]:
        try:
            return {
                path: (stamp, Facts(*facts)) for path, (stamp, facts) in json.loads(self._file.read_bytes()).items()
            }
        except (OSError, ValueError, TypeError, AttributeError):
            return {}


def _stamp(path: str) -> list[int] | None:
    """The time of its status also shows a change of permissions."""
    try:
        paths = [path, *sorted(map(str, Path(path).glob("*/*")))] if os.path.isdir(path) else [path]
        return [n for status in map(os.stat, paths) for n in (status.st_size, status.st_mtime_ns, status.st_ctime_ns)]
    except OSError:
        return None


def _read(path: str) -> Facts:
    from sdcli.models.errors import ModelError

    try:
        return _identify(os.path.abspath(path)) if os.path.exists(path) else Facts("damaged", remark="a broken link")
    except ModelError as error:
        remark = str(error).replace(os.path.abspath(path), "").strip()
        return Facts("other" if "sdcli does not" in remark else "damaged", remark=remark)
    except Exception as error:  # noqa: BLE001 - whatever one file holds, the others are listed
        return Facts("damaged", remark=f"cannot be read: {type(error).__name__}")


def _identify(path: str) -> Facts:
    from sdcli.models.errors import ModelError, UnsupportedModel
    from sdcli.models.identify.architecture import read_unet
    from sdcli.models.identify.checkpoint import open_checkpoint
    from sdcli.models.identify.kinds import require
    from sdcli.models.summary import summarize

    checkpoint = open_checkpoint(path)
    if "unet.conv_out.weight" not in checkpoint.tensors:
        summary = summarize(path)
        kind = _KINDS.get(summary.kind)
        if kind is None or (summary.refusal and kind not in ("vae", "text_encoder")):
            return Facts("other", remark=summary.kind)
        return Facts(kind, None if kind == "upscaler" else summary.family)
    try:  # a summary would build its graphs, and may even run its UNet
        require(checkpoint, "unet")
        family, _ = read_unet(checkpoint.part("unet"), path)
    except ModelError as error:
        return Facts("other", remark=error.args[1] if isinstance(error, UnsupportedModel) else "a UNet of another kind")
    return Facts("model" if "text" in checkpoint.networks else "unet", family.name)
