"""Models on the Hugging Face hub: `owner/repo` in diffusers' layout, or one file as `owner/repo:file`."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sdcli.models.containers import folders
from sdcli.models.containers.reader import EXTENSIONS
from sdcli.models.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

T = TypeVar("T")

_SCHEME = "hf://"  # says that the name is no path, so the token may go with it
_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<file>[^/.][^/]*(?:/[^/.][^/]*)*))?", re.ASCII)
_TIMEOUT_S = 20
_BUSY = (429, 500, 502, 503, 504)
_WAITS_S = (1, 2, 4, 8)
_MAX_WAIT_S = 60


def is_hub_id(source: str) -> bool:
    """A mistyped path is not sent to the hub, where that can be told."""
    if not (match := _ID.fullmatch(source.removeprefix(_SCHEME))):
        return False
    return source.startswith(_SCHEME) or not (
        match["repo"].lower().endswith(EXTENSIONS) or os.path.isdir(match["owner"])
    )


def fetch(source: str, networks: Collection[str]) -> Path:
    """The file or the folder in the hub's cache, downloading what those networks need only if it is not there."""
    repo, _, file = source.removeprefix(_SCHEME).partition(":")
    for snapshot in _cached_snapshots(repo):
        if os.path.isfile(snapshot / file) if file else _is_complete(snapshot, networks):
            return snapshot / file
    try:
        return _download(repo, file, networks, is_surely_an_id=source.startswith(_SCHEME)) / file
    except ModelError:
        raise
    except Exception as error:  # noqa: BLE001 (the library's versions raise the types of different HTTP clients)
        raise ModelError(_explain(repo, error)) from None


def _cached_snapshots(repo: str) -> Iterator[Path]:
    """That of `main`, then earlier ones, newest first: any tool that fetches one file of a later commit moves `main`."""
    from huggingface_hub.constants import HF_HUB_CACHE  # the library's own look-up takes 0.3 s to import

    root = Path(HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    refs = {path: path.read_text(errors="replace").strip() for path in root.glob("refs/**/*") if path.is_file()}
    if main := refs.get(root / "refs" / "main"):
        yield root / "snapshots" / main
    unnamed = [path for path in root.glob("snapshots/*") if path.name not in refs.values()]  # not another branch
    yield from sorted(unnamed, key=os.path.getmtime, reverse=True)


def _is_complete(snapshot: Path, networks: Collection[str]) -> bool:
    listing = folders.list_folder(snapshot)
    if folders.is_pipeline(listing):
        if not (index := folders.read_config(snapshot / folders.INDEX)):
            return False
        networks = [network for network in networks if index.get(folders.PARTS[network]) not in (None, [None, None])]
        parts = [folders.PARTS[network] for network in networks]
        configs = [name for network in networks for name in folders.CONFIGS[network].values()]
    else:
        parts, configs = [""], [folders.LONE_CONFIG]
    try:
        return listing >= set(configs) and all(folders.weight_files(listing, p, "", prefer_fp16=True) for p in parts)
    except ModelError:  # some shards of several
        return False


def _needed(repo: str, listing: Collection[str], networks: Collection[str]) -> list[str]:
    if folders.is_pipeline(listing):
        if "unet" in networks and not any(name.startswith("unet/") for name in listing):
            raise ModelError(
                f"{repo} has no UNet, so it is not an SD 1.x, SD 2.x or SDXL model (SD3 and Flux have none)"
            )
        configs = [folders.INDEX, *(name for network in networks for name in folders.CONFIGS[network].values())]
        parts = [folders.PARTS[network] for network in networks]
    else:
        configs, parts = [folders.LONE_CONFIG], [""]
    weights = [name for part in parts for name in folders.weight_files(listing, part, repo, prefer_fp16=True)]
    if not weights:
        files = sorted(name for name in listing if name.endswith(EXTENSIONS))
        advice = f"; name one of its files, as in {repo}:{files[0]}" if files else ""
        raise ModelError(f"{repo} holds no weights in diffusers' layout{advice}")
    return [name for name in configs if name in listing] + weights


def _download(repo: str, file: str, networks: Collection[str], *, is_surely_an_id: bool) -> Path:
    """All files come from one commit, whatever is pushed meanwhile."""
    from huggingface_hub import hf_hub_download

    info = _look_up(repo, is_surely_an_id)
    listing = [sibling.rfilename for sibling in info.siblings or ()]
    if file and file not in listing:
        raise ModelError(f"{repo} has no file {file}")
    names = [file] if file else _needed(repo, listing, networks)
    paths = [_retried(partial(hf_hub_download, repo, name, revision=info.sha)) for name in names]
    snapshot = Path(str(paths[0])).parents[names[0].count("/")]
    with suppress(OSError):  # the library records no branch for a commit that was asked for by its hash
        (refs := snapshot.parents[1] / "refs").mkdir(exist_ok=True)
        (refs / "main").write_text(snapshot.name)
    return snapshot


def _look_up(repo: str, is_surely_an_id: bool) -> "ModelInfo":
    """The name may be a mistyped path, so the token goes with it only if it starts with the user or their organisation."""
    from huggingface_hub import errors, get_token, model_info, whoami

    ask = partial(model_info, repo, timeout=_TIMEOUT_S)
    if not is_surely_an_id:
        try:
            return _retried(partial(ask, token=False))
        except errors.GatedRepoError:
            pass  # so it exists
        except errors.RepositoryNotFoundError:
            user = _retried(whoami) if get_token() else {}
            owners = {account.get("name", "").casefold() for account in (user, *user.get("orgs", ()))}
            if repo.partition("/")[0].casefold() not in owners:
                raise
    return _retried(ask)


def _retried(request: Callable[[], T]) -> T:
    for wait_s in _WAITS_S:
        try:
            return request()
        except Exception as error:
            response: Any = getattr(error, "response", None)
            if response is None or response.status_code not in _BUSY:
                raise
            asked = response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), _MAX_WAIT_S) if asked.isdecimal() else wait_s)
    return request()


def _explain(repo: str, error: Exception) -> str:
    from huggingface_hub import errors

    # The library reports any refusal of a file that it does not know as a lost connection, with the truth as the cause.
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), None)
    if isinstance(error, errors.GatedRepoError) or status == 403:
        return (
            f"{repo} is gated, or closed to your token: accept its terms on Hugging Face, then run `hf auth login` "
            "with a token that may read gated repositories"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 404):
        return (
            f"{repo} is neither a path here nor a public model on Hugging Face "
            f"(for a private one, run `hf auth login` and write {_SCHEME}{repo})"
        )
    cause = f"it is busy (HTTP {status}), so try again later" if status in _BUSY else str(error).partition("\n")[0]
    return f"cannot download {repo} from Hugging Face: {cause or type(error).__name__}. `-m demo` needs no download"
