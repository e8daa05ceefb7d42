"""Surviving a mapped file that another program cuts short, as `cp` does when it copies over one.

Reading past a file's new end raises SIGBUS inside NumPy or the driver, where Python's own signal handlers cannot help.
This handler maps zeros in the file's place, so the read ends, and the file's next `check` reports what happened.
"""

import ctypes
import mmap
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs


@dataclass
class _Guard:
    address: int
    has_changed: Callable[[], bool]
    rescued: set[int] = field(default_factory=set)  # threads: a second fault in one has another cause


_guards: WeakKeyDictionary[mmap.mmap, _Guard] = WeakKeyDictionary()


def guard(data: mmap.mmap, has_changed: Callable[[], bool]) -> None:
    _guards[data] = _Guard(np.frombuffer(data, np.uint8).ctypes.data, has_changed)
    _install_handler()


@cache
def _install_handler() -> object:
    """Returns the callback, which must outlive the call."""
    if sys.platform == "win32":  # it lets nobody cut a mapped file
        return None
    libc = ctypes.CDLL(None)

    def handle(number: int) -> None:
        thread = threading.get_ident()
        lost = [
            (data, each) for data, each in list(_guards.items()) if thread not in each.rescued and each.has_changed()
        ]
        for data, each in lost:
            each.rescued.add(thread)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            address, size = ctypes.c_void_p(each.address), ctypes.c_size_t(len(data))
            libc.mmap(address, size, mmap.PROT_READ, flags, -1, ctypes.c_long(0))
        if not lost:
            libc.signal(number, None)  # the read is tried again, and ends the process as it would have

    callback = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle)
    libc.signal(int(signal.SIGBUS), callback)
    return callback
