"""What a `Failure` holds. Each is an exception, so the traceback of a failed `unwrap()` shows the cause."""


class RoutefitError(Exception):
    """The base of every failure value."""


class BadInput(RoutefitError, ValueError):
    """The caller's data can't be used. The message names the cause."""


def quoted(value: object) -> str:
    """Show an outside value in a message: on one line, short, and with no control characters."""
    shown = repr(value[:80] if isinstance(value, str) else value)
    return shown if len(shown) <= 80 else shown[:77] + "..."
