"""The program's entry. It imports nothing slow, so that it can be stopped cleanly from its first moment."""

import atexit
import gc
import os
import signal
import sys
from threading import Timer
from time import monotonic
from typing import NoReturn

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # each system has some of them
_CLEAN_UP_SECONDS, _UNCOLLECTED_SECONDS = 1.0, 4.0


def main() -> NoReturn:
    _collect_seldom()
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # 2^20 clocks. NumPy's idle threads would spin beside ours
    bytes(16 << 20)  # once glibc has freed such a block it keeps smaller ones, so pictures' arrays fault no pages in
    statuses: list[int] = []
    atexit.register(_leave, statuses)  # the first to be registered runs last
    stops: list[float] = []

    def stop(*_: object) -> None:
        # `timeout` signals a process and then its group. The second signal must not cut the clean-up short.
        if not stops or monotonic() - stops[-1] > _CLEAN_UP_SECONDS:
            stops.append(monotonic())
            raise KeyboardInterrupt

    try:
        for name in _STOP_SIGNALS:
            if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
                signal.signal(number, stop)
        from sdcli.commands import app

        app.main()
    except BaseException as error:  # an interrupted import can raise any error
        if stops:
            statuses.append(130)
            sys.exit(130)
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            statuses.append(error.code)
        raise


def _collect_seldom() -> None:
    """Imports and plans make many objects, and almost no garbage. Most commands end before the first collection."""
    gc.set_threshold(50_000)
    gc.disable()
    timer = Timer(_UNCOLLECTED_SECONDS, gc.enable)
    timer.daemon = True
    timer.start()


def _leave(statuses: list[int]) -> None:
    """Threads have ended and files are closed. The system frees the rest faster than Python and CUDA would."""
    try:
        sys.stderr.flush()
        sys.stdout.flush()
    except (OSError, ValueError, AttributeError):  # a stream is full, broken or closed
        if not any(statuses):  # no error has been reported yet, so Python must
            return
    if statuses:
        os._exit(statuses[0])


if __name__ == "__main__":
    main()
