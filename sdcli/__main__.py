"""The program's entry. It imports nothing slow, so that it can be stopped cleanly from its first moment."""

import atexit
import gc
import signal
import sys
from time import monotonic
from typing import NoReturn

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # each system has some of them
_CLEAN_UP_SECONDS = 1.0


def main() -> NoReturn:
    # Imports and plans make many objects and almost no garbage, so collecting is rarer, and left out at the exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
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
    except BaseException:  # an interrupted import can raise any error
        if stops:
            sys.exit(130)
        raise


if __name__ == "__main__":
    main()
