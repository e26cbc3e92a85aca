"""Runs a JSON list of command lines in one start of the ranks.

Each engine's first gradient, whole, goes into the run's folder.
"""

import json
import sys
from pathlib import Path

import torch
from deepspeed import DeepSpeedEngine
from safetensors.torch import save_file

from tercet.cli import main
from tercet.runtime import ranks
from tercet.runtime.engine_state import EngineState


def run(arguments):
    gradients, step = {}, DeepSpeedEngine.step

    def recording(engine, **options):
        step(engine, **options)
        if engine.global_steps == 1:  # Adam's first moment is then a tenth of the gradient, at every ZeRO stage
            state, model = EngineState(engine), type(engine.module).__name__
            gradients.update({f"{model}/{name}": 10 * state.get(name)["exp_avg"] for name in state.parameters})

    DeepSpeedEngine.step = recording
    try:
        main(arguments)
    finally:
        DeepSpeedEngine.step = step
    if ranks.is_main():
        folder = Path(arguments[arguments.index("--output_dir") + 1])
        save_file({name: torch.clone(x) for name, x in gradients.items()}, folder / "gradients.st")


if __name__ == "__main__":
    for arguments in json.loads(sys.argv[1]):
        run(arguments)
