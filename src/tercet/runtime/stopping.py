"""Turns signals into a request to stop, which the loop honours once its step is done."""

import signal
from typing import Any, Self

import psutil

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    def __init__(self) -> None:
        self.received: list[int] = []
        # SIGTERM ends the `deepspeed` command without a word to the ranks, so they watch it and its launcher.
        parents = psutil.Process().parents()[:2]
        self.launchers = parents if parents and _is_deepspeeds_launcher(parents[0]) else []

    def __enter__(self) -> Self:
        self.handlers = {number: signal.signal(number, self._receive) for number in SIGNALS}
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    @property
    def number(self) -> int:
        """The signal that asked this rank to stop, or 0."""
        if self.received:
            return self.received[0]
        return 0 if all(map(_is_alive, self.launchers)) else signal.SIGTERM

    def _receive(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.received.append(number)


def _is_deepspeeds_launcher(process: psutil.Process) -> bool:
    try:
        return "deepspeed.launcher.launch" in process.cmdline()
    except psutil.Error:
        return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
