"""`tercet pipeline`. Each part has its own processes, and skips or resumes as it would alone."""

import importlib
import os
import shlex
import tempfile
from pathlib import Path

import torch

from tercet.config.errors import RunError, UsageError
from tercet.config.pipeline import PipelineConfig
from tercet.tools.launch import launch
from tercet.tools.report import write_report

TITLES = {"sft": "Step 1 of 3", "reward": "Step 2 of 3", "rlhf": "Step 3 of 3", "compare": "The comparison"}
# Of the checks' lines, those that should not wait until their step starts.
EARLY = ("shared", "checking", "warning", "no effect")


def run(config: PipelineConfig) -> None:
    gpus = torch.cuda.device_count()
    count = config.num_gpus or gpus or 1
    if count > gpus > 0:
        raise UsageError(f"--num_gpus is {count}, and only {gpus} are visible. Lower it, or leave it out.")
    is_launched = os.environ.get("WORLD_SIZE", "1") != "1"
    if config.dry_run and (count == 1 or is_launched):
        importlib.import_module("tercet.tools.rehearsal").check(config)  # it alone needs DeepSpeed
        return
    if is_launched:
        raise UsageError("The pipeline starts its own ranks. Run `tercet pipeline` without a launcher.")
    _check(config, count)
    if config.dry_run:
        return
    for name, title in TITLES.items():
        command = [name, *config.commands[name]]
        print(f"\n{title}: tercet {shlex.join(command)}\n", flush=True)
        if status := launch(command, count):
            error = RunError(f"{title} ({name}) ended with status {status}. The same command goes on from there.")
            error.exit_status = status
            raise error
    print()
    write_report(Path(config.output_dir))


def _check(config: PipelineConfig, count: int) -> None:
    """On as many ranks as will train, since the plan depends on them."""
    print(f"Checking the three steps and the comparison, on {count} rank{'s' * (count > 1)}.", flush=True)
    with tempfile.TemporaryFile("w+") as plans:
        arguments = [word for word in config.arguments if word not in ("--dry_run", "--dry-run")]
        status = launch(["pipeline", *arguments, "--dry_run"], count, None if config.dry_run else plans)
        if status:  # the checks have said why
            raise SystemExit(status)
        plans.seek(0)
        print("".join(line for line in plans if line.startswith(EARLY)), end="")
