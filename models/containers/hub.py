"""Models on the Hugging Face hub: `owner/repo` in diffusers' layout, or one file as `owner/repo:file`."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from sdcli.models.containers import folders
from sdcli.models.containers.reader import EXTENSIONS
from sdcli.models.errors import ModelError

_TIMEOUT_S = 20
_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<file>[^/.][^/]*(?:/[^/.][^/]*)*))?", re.ASCII)


def is_hub_id(source: str) -> bool:
    """A mistyped path is not sent to the hub, where that can be told."""
    match = _ID.fullmatch(source)
    return match is not None and not match["repo"].lower().endswith(EXTENSIONS) and not os.path.isdir(match["owner"])


def fetch(source: str, networks: Collection[str]) -> Path:
    """The file or the folder in the hub's cache, downloading what those networks need only if it is not there."""
    repo, _, file = source.partition(":")
    snapshot = _cached_snapshot(repo)
    if snapshot is None or not (os.path.isfile(snapshot / file) if file else _is_complete(snapshot, networks)):
        snapshot = _download(repo, file, networks)
    return snapshot / file


def _cached_snapshot(repo: str) -> Path | None:
    from huggingface_hub.constants import HF_HUB_CACHE  # the library's own look-up takes 0.3 s to import

    root = Path(HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    main = root / "refs" / "main"
    return root / "snapshots" / main.read_text().strip() if os.path.isfile(main) else None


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


def _download(repo: str, file: str, networks: Collection[str]) -> Path:
    from huggingface_hub import errors, hf_hub_download, model_info

    try:
        listing = [sibling.rfilename for sibling in model_info(repo, timeout=_TIMEOUT_S).siblings or ()]
        if file and file not in listing:
            raise ModelError(f"{repo} has no file {file}")
        names = [file] if file else _needed(repo, listing, networks)
        paths = [Path(hf_hub_download(repo, name)) for name in names]
    except ModelError:
        raise
    except errors.GatedRepoError:
        raise ModelError(
            f"{repo} is gated: accept its terms on Hugging Face, then log in with `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{repo} is neither a path here nor a public model on Hugging Face (for a private one, run `hf auth login`)"
        ) from None
    except Exception as error:  # noqa: BLE001 (the library's versions raise the types of different HTTP clients)
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ModelError(f"cannot download {repo} from Hugging Face: {cause}. `-m demo` needs no download") from None
    return paths[0].parents[names[0].count("/")]
