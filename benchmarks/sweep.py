"""Times PPO away from the tuned case, one change at a time, and prints a Markdown table.

python benchmarks/sweep.py [CASE ...]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from run import ON_GPU, save_models, time_tercet
from workloads import WORKLOADS, Workload, make_rows

BASE = WORKLOADS["W1"] if ON_GPU else Workload("ppo", "small", 64, answer_tokens=64, prompt_tokens=64)
# The cache takes what memory allows, so this holds it to four rows. It also shortens the start-up, which is not timed.
SMALL_CACHE = """
import tercet.cli, tercet.rollout.engine as engine, tercet.stages.rlhf.roles as roles
roles.CALIBRATION_ANSWERS = (2, 2)
real = engine.Decoder
engine.Decoder = lambda policy, sampling, slots, *rest, **named: real(policy, sampling, min(slots, 4), *rest, **named)
tercet.cli.main()
"""
LONG = 10 * BASE.answer_tokens
CASES = {
    "base": {},
    "Qwen": {"shape": "qwen2.5-1.5b" if ON_GPU else "small-qwen"},
    "8 rows": {"rows": 8},
    "80 rows": {"rows": 80},
    "512 rows": {"rows": 512, "updates": 1},
    "8 rows, ten times as long": {"rows": 8, "prompt_tokens": LONG, "answer_tokens": LONG, "updates": 1},
    "8 answers of 4,096, 4 slots": {"rows": 8, "answer_tokens": 4096, "updates": 1, "program": ("-c", SMALL_CACHE)},
    "uneven lengths": {
        "prompt_tokens": None,
        "answer_tokens": 4 * BASE.answer_tokens,
        "stop_share": 1 / BASE.answer_tokens,
    },
    "LoRA": {"flags": "--actor_lora_dim=16 --critic_lora_dim=16"},
    "top-p": {"flags": "--top_p=0.9"},
    "four epochs": {"flags": "--ppo_epochs=4", "updates": 1},
    "checkpointing": {"flags": "--actor_gradient_checkpointing --critic_gradient_checkpointing"},
    "ZeRO 3": {"flags": "--actor_zero_stage=3 --critic_zero_stage=3"},
    "8 rows, 200 rollouts": {"rows": 8, "prompt_tokens": None, "updates": 200},
}


def measure(flags="", updates=3, program=("-m", "tercet"), **changes):
    workload = replace(BASE, **changes)
    with tempfile.TemporaryDirectory() as name:
        save_models(workload, Path(name))
        rows = make_rows(workload, workload.rows * (updates + 1), None)
        steps, _ = time_tercet(workload, rows, Path(name), flags.split(), program)
    seconds, generating = (fmean(step[f"perf/{phase}_seconds"] for step in steps) for phase in ("step", "generate"))
    tokens = fmean(step["perf/tokens_per_second"] * step["perf/step_seconds"] for step in steps)
    memory = " → ".join(f"{step['perf/peak_memory_gib']:.2f}" for step in [*steps[19:20], steps[-1]])
    return f"{seconds:.2f} | {generating:.2f} | {tokens / seconds:,.0f} | {memory}"


if __name__ == "__main__":
    print(f"{BASE}\n\n| Case | s per rollout | of which generating | tokens/s | peak GiB |\n|---|---|---|---|---|")
    for case in sys.argv[1:] or CASES:
        print(f"| {case} | {measure(**CASES[case])} |", flush=True)
