"""Failures that a user can cause or cure. Their messages are shown as they are, with no traceback."""


class Error(Exception):
    """The base of every expected failure, in all three layers."""


class DeviceError(Error):
    """The GPU, its driver or the kernel compiler is missing or has failed."""


class MemoryShortage(Error):
    """The job does not fit the card or the host."""


class PinningFailed(MemoryShortage):
    """The host will not page-lock that much. WSL 2 may allow only 1 GB, however much is free."""
