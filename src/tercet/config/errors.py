"""The errors that end a run with one message and no traceback."""


class RunError(Exception):
    """The run cannot go on."""

    exit_status = 1


class UsageError(RunError):
    """A mistake of the user's. The message names the cause and the cure."""

    exit_status = 2


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
