"""Times one update of a workload by phase, through Tercet's command line and, on the same batches, through TRL.

python benchmarks/run.py C1 --trl_python /path/to/trl-env/bin/python
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import transformers
from workloads import SHAPES, WORKLOADS, arithmetic, make_rows, save_model, word

from tercet.config.base import StepConfig
from tercet.data.order import batches
from tercet.models.linear import linear

ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], epilog="Other flags go to Tercet.")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--shape", choices=SHAPES, help="another model shape, for every role")
    parser.add_argument("--rows", type=int, help="another number of rows per update")
    parser.add_argument("--updates", type=int, default=4, help="timed updates, after one that warms up")
    parser.add_argument("--dialogues", type=Path, help="gzipped HH transcripts, whose lengths the rows then have")
    parser.add_argument("--trl_python", help="the interpreter of an environment with TRL, for PPO 1.12.0")
    options, flags = parser.parse_known_args()
    workload = WORKLOADS[options.workload]
    if options.shape:
        workload = replace(workload, shape=options.shape, critic_shape=None)
    workload = replace(workload, rows=options.rows or workload.rows)

    print(f"{workload}\non {torch.cuda.get_device_name() if ON_GPU else f'{torch.get_num_threads()} CPU threads'}")
    with tempfile.TemporaryDirectory() as name:
        folder, timed = Path(name), "generate" if workload.kind == "generate" else "step"
        sizes = save_models(workload, folder)
        rows = make_rows(workload, workload.prompts * (options.updates + 1), options.dialogues)
        ours = report("Tercet", timed, *time_tercet(workload, rows, folder, flags))
        rate = arithmetic(workload, in_order(rows)[workload.prompts :], *sizes) / options.updates / ours
        print(f"  {rate / 1e9:,.0f} GFLOP/s, {rate / peak_rate():.0%} of what one large matrix product reaches here")

        peers = {}
        if workload.kind == "generate":
            peers["DeepSpeed's rollout"] = partial(time_tercet, flags=["--rollout_backend=deepspeed"])
        if options.trl_python:
            trl = partial(time_trl, python=options.trl_python)
            peers["transformers' generate" if workload.kind == "generate" else "TRL at its defaults"] = trl
            if workload.kind != "generate":
                peers["TRL by length, without checkpointing" + ", compiled" * ON_GPU] = partial(trl, tuned=True)
        for title, peer in peers.items():
            print(f"  Tercet is {report(title, timed, *peer(workload, rows, folder)) / ours:.2f} times as fast")


def save_models(workload, folder):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    policy = save_model(
        workload.shape, transformers.AutoModelForCausalLM, folder / "policy", DTYPE, workload.stop_share
    )
    critic_shape = workload.critic_shape or workload.shape
    scorer = save_model(critic_shape, transformers.AutoModelForSequenceClassification, folder / "scorer", DTYPE)
    torch.cuda.empty_cache()
    return policy, scorer


def peak_rate():
    size = 8192 if ON_GPU else 2048
    x, seconds = torch.randn(size, size, dtype=DTYPE, device="cuda" if ON_GPU else "cpu"), []
    for _ in range(10):
        start = time.perf_counter()
        linear(x, x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def in_order(rows):
    """As Tercet takes them."""
    return [rows[index] for index in next(batches(len(rows), len(rows), StepConfig.seed, len(rows)))]


def time_tercet(workload, rows, folder, flags, program=("-m", "tercet")):
    """Each update's metrics but the first's, which warms up."""
    lines = [json.dumps({name: "".join(map(word, tokens)) for name, tokens in row.items()}) for row in rows]
    (folder / "train.jsonl").write_text("\n".join(lines))
    (folder / "eval.jsonl").write_text(lines[0])
    settings = {"data_path": folder / "train.jsonl", "eval_data_path": folder / "eval.jsonl"}
    settings["data_split"] = ",".join(str(int(workload.step == step)) for step in ("sft", "reward", "rlhf"))
    settings |= {"data_output_path": folder / "cache", "output_dir": folder / "tercet"}
    if ON_GPU:  # as it would be in a run of real length
        settings["compile"] = "true"
    if workload.step == "rlhf":
        settings |= {"actor_model_name_or_path": folder / "policy", "max_answer_seq_len": workload.answer_tokens}
        settings |= dict.fromkeys(("per_device_generation_batch_size", "per_device_training_batch_size"), workload.rows)
        settings["max_prompt_seq_len"] = max(len(row["prompt"]) for row in rows)
        if workload.kind == "ppo":
            settings["reward_model_name_or_path"] = folder / "scorer"
        else:
            settings["reward_fn"] = f"{Path(__file__).with_name('workloads.py')}:score"
            settings["advantage"] = "grpo" if workload.kind == "grpo" else "reinforce_pp"
            settings["num_samples_per_prompt"] = workload.samples
    else:
        settings["model_name_or_path"] = folder / ("policy" if workload.step == "sft" else "scorer")
        settings["per_device_train_batch_size"] = workload.rows
    shutil.rmtree(folder / "tercet", ignore_errors=True)
    command = [sys.executable, *program, workload.step, *(f"--{key}={value}" for key, value in settings.items())]
    usage = execute([*command, *flags], folder)
    steps = [json.loads(line) for line in (folder / "tercet" / "metrics.jsonl").read_text().splitlines()]
    return steps[2:], usage


def time_trl(workload, rows, folder, python, tuned=False):
    size = workload.prompts
    warm_up, timed = in_order(rows)[:size], in_order(rows)[size:]
    if tuned:
        columns = {"rlhf": ["prompt"], "sft": ["prompt", "chosen"], "reward": ["prompt", "chosen", "rejected"]}
        timed.sort(key=lambda row: sum(len(row[column]) for column in columns[workload.step]))
    job = {name: str(folder / name) for name in ("policy", "scorer", "output", "result")}
    job |= {"kind": workload.kind, "answer_tokens": workload.answer_tokens, "samples": workload.samples, "tuned": tuned}
    job["batches"] = [warm_up] + [timed[n : n + size] for n in range(0, len(timed), size)]
    (folder / "job.json").write_text(json.dumps(job))
    usage = execute([python, str(Path(__file__).with_name("with_trl.py")), str(folder / "job.json")], folder)
    return json.loads((folder / "result").read_text()), usage


def execute(command, folder):
    """The command's seconds, and its peak resident memory in GiB."""
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def report(title, timed, steps, usage):
    seconds, resident = usage
    means = {key[5:-8]: fmean(step[key] for step in steps) for key in steps[0] if key.endswith("_seconds")}
    means.pop("evaluation", None)
    whole, each = means["step"], means.pop(timed)
    print(f"{title}: {each:.3f} s per {'rollout' if timed == 'generate' else 'update'} (mean of {len(steps)})")
    for phase, mean in means.items() if timed == "step" else ():
        print(f"  {phase:<14}{mean:8.3f} s")
    if "perf/tokens_per_second" in steps[0]:
        tokens = fmean(step["perf/tokens_per_second"] * step["perf/step_seconds"] for step in steps)
        print(f"  {tokens:,.0f} real tokens of prompts and answers each, {tokens / each:,.0f} per second")
    print(f"  peak memory {steps[-1].get('perf/peak_memory_gib', resident):.1f} GiB")
    print(f"  {seconds - whole * len(steps):.0f} s outside the timed updates: start-up, warm-up, evaluation and saving")
    return each


if __name__ == "__main__":
    main()
