"""Runs a `tercet` command on this node's ranks.

`deepspeed` and `torchrun` drop some signals, and kill a rank 30 seconds after others, perhaps in the middle of its
checkpoint. So the ranks are started here, and given the variables that those launchers set.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import IO

import tercet
from tercet.runtime.stopping import StopRequest

# Once a rank has failed, the others have this long to end by themselves.
GRACE_SECONDS = 5.0


def launch(arguments: list[str], count: int, stdout: IO[str] | None = None) -> int:
    """The status of the first rank to fail, or that of a signal that this process got, or else 0."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    # From a bare clone, only this process knows where the package is.
    shared["PYTHONPATH"] = os.pathsep.join(
        filter(None, (str(Path(tercet.__file__).parents[1]), os.getenv("PYTHONPATH")))
    )
    command, processes = [sys.executable, "-P", "-m", "tercet", *arguments], []
    with StopRequest() as stop:
        try:
            for rank in map(str, range(count)):
                variables = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
                processes.append(subprocess.Popen(command, env=variables, stdout=stdout))
            status = _wait(processes, stop)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    return 128 + stop.number if stop.number else 128 - status if status < 0 else status


def _wait(processes: list[subprocess.Popen[bytes]], stop: StopRequest) -> int:
    status, deadline, passed_on = 0, float("inf"), False
    while True:
        statuses = [process.poll() for process in processes]
        if not status and (status := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + GRACE_SECONDS
        if None not in statuses or time.monotonic() > deadline:
            return status
        if stop.number and not passed_on:
            passed_on = True
            for process in processes:
                # Ctrl-C has also reached the ranks from the terminal, and a second would end them without saving.
                process.send_signal(signal.SIGTERM if stop.number == signal.SIGINT else stop.number)
        time.sleep(0.1)
