"""An exception for each of the library's statuses."""


class Error(Exception):
    """The base of all that gpud raises. `status` is the C library's name for the failure."""

    status = "internal"


class InvalidError(Error, ValueError):
    """An argument, a tensor or a file is wrong."""

    status = "invalid"


class NotFoundError(Error, LookupError):
    """No such model or version."""

    status = "not_found"


class UnsupportedError(Error):
    """Valid, but gpud cannot do it."""

    status = "unsupported"


class NoMemoryError(Error, MemoryError):
    """It does not fit on the host or on the device."""

    status = "no_memory"


class BusyError(Error):
    """A queue is full. Try again."""

    status = "busy"


class DeadlineError(Error, TimeoutError):
    """The timeout passed."""

    status = "timeout"


class CancelledError(Error):
    """The call was given up before it ended."""

    status = "cancelled"


class UnavailableError(Error, ConnectionError):
    """No daemon answers, or it is stopping. Try again."""

    status = "unavailable"


class DeniedError(Error, PermissionError):
    """The caller lacks permission."""

    status = "denied"


class InternalError(Error):
    """A fault in gpud or in the device."""


class LostError(Error):
    """A device tensor or a version went with the daemon that had it."""

    status = "lost"


_BY_STATUS = {kind.status: kind for kind in Error.__subclasses__()}


def from_status(status: str, message: bytes) -> Error:
    return _BY_STATUS.get(status, InternalError)(message.decode(errors="replace"))
