"""Text and numbers as they are shown to people."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tercet.config.errors import first_line


def printable(text: str, keep: str = "") -> str:
    """Text with nothing in it that a terminal would obey, not even a line break, but for the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def losses(counts: Mapping[str, int]) -> str:
    """What follows a number of rows: how many were cut or dropped, and why."""
    return "".join(f"; {count:,} {reason}" for reason, count in counts.items() if count)


def number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


@contextmanager
def dispensable(what: str) -> Iterator[None]:
    """For what only describes a run: no fault in it is worth the run."""
    try:
        yield
    except Exception as error:
        print(f"{'warning':<10}{what} is left out: {printable(first_line(error))}", flush=True)
