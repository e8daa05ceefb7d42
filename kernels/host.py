"""How much of the host's memory this process may still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# By controller name, which cgroup v2 leaves empty: the limit's file, and the counts of what cannot be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def available_bytes() -> int:
    """psutil sees the whole machine, even from inside a container."""
    import psutil  # slow to import, and most plans for a card do not ask

    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    for line in OWN_CGROUPS.read_text(errors="replace").splitlines() if OWN_CGROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        (limit_file, counts), group = _CGROUP_FILES[controller], PurePosixPath(path.lstrip("/"))
        for folder in (CGROUP_ROOT / controller / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # this level is not mounted here, or its limit is "max"
                limit = int((folder / limit_file).read_text())
                used = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield limit - sum(int(used.get(count, 0)) for count in counts)
