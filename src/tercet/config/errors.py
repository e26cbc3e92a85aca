"""The errors that end a run with one message and no traceback."""


class RunError(Exception):
    """The run cannot go on."""

    exit_status = 1


class UsageError(RunError):
    """A mistake of the user's. The message names the cause and the cure."""

    exit_status = 2


class RankError(RunError):
    """A fault of one rank's own, which the others cannot report for it."""


class Stopped(RunError):
    """A signal has ended the run, after a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


class NothingToDo(Exception):
    """The command ends well without training."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
