"""Text and numbers as they are shown to people."""

from collections.abc import Iterator
from contextlib import contextmanager

from tercet.config.errors import first_line


def printable(text: str) -> str:
    """Text on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


@contextmanager
def dispensable(what: str) -> Iterator[None]:
    """For what only describes a run: no fault in it is worth the run."""
    try:
        yield
    except Exception as error:
        print(f"{'warning':<10}{what} is left out: {printable(first_line(error))}", flush=True)
