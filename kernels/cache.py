"""A disk cache for what can be made again: kernels, a card's costs, files' hashes and a model's prediction type."""

import os
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

_DIGEST_BYTES = sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("SDCLI_CACHE") or user_cache_path("sdcli"))


def cached(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key, whose `repr` must name all that the result depends on."""
    if (value := recall(kind, key)) is None:
        value = make()
        with suppress(OSError):  # a cache that cannot be written costs only time
            keep(kind, key, value)
    return value


def recall(kind: str, key: object) -> bytes | None:
    """An entry starts with the hash of the rest, so a damaged one counts as missing."""
    with suppress(OSError):
        stored = _path(kind, key).read_bytes()
        if sha256(value := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return value
    return None


def keep(kind: str, key: object, value: bytes) -> None:
    path = _path(kind, key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(sha256(value).digest() + value)
        draft.replace(path)


def forget(kind: str, key: object) -> None:
    _path(kind, key).unlink(missing_ok=True)


def _path(kind: str, key: object) -> Path:
    return cache_folder() / kind / sha256(ascii(key).encode()).hexdigest()[:32]
