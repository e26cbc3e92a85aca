"""Times one update of a workload by phase, through Tercet's command line and, on the same batches, through TRL.

python benchmarks/run.py C1 --trl_python /path/to/trl-env/bin/python
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
import transformers
from workloads import SHAPES, WORKLOADS, make_rows, save_model, word

from tercet.config.base import StepConfig
from tercet.data.order import batches


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], epilog="Other flags go to Tercet.")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--shape", choices=SHAPES, help="another model shape, for every role")
    parser.add_argument("--rows", type=int, help="another number of rows per update")
    parser.add_argument("--updates", type=int, default=4, help="timed updates, after one that warms up")
    parser.add_argument("--dialogues", type=Path, help="gzipped HH transcripts, whose lengths the rows then have")
    parser.add_argument("--trl_python", help="the interpreter of an environment with trl==1.12.0")
    options, flags = parser.parse_known_args()
    workload = WORKLOADS[options.workload]
    if options.shape:
        workload = replace(workload, shape=options.shape, critic_shape=None)
    workload = replace(workload, rows=options.rows or workload.rows)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()

    on_gpu = torch.cuda.is_available()
    print(f"{workload}\non {torch.cuda.get_device_name() if on_gpu else f'{torch.get_num_threads()} CPU threads'}")
    with tempfile.TemporaryDirectory() as name:
        folder, dtype = Path(name), torch.bfloat16 if on_gpu else torch.float32
        save_model(workload.shape, transformers.AutoModelForCausalLM, folder / "policy", dtype)
        critic_shape = workload.critic_shape or workload.shape
        save_model(critic_shape, transformers.AutoModelForSequenceClassification, folder / "scorer", dtype)
        torch.cuda.empty_cache()
        rows = make_rows(workload, workload.rows * (options.updates + 1), options.dialogues)
        ours = report("Tercet", *time_tercet(workload, rows, folder, flags))
        if options.trl_python:
            for title, tuned in (("TRL at its defaults", False), ("TRL, by length and without checkpointing", True)):
                theirs = report(title, *time_trl(workload, rows, folder, options.trl_python, tuned))
                print(f"  Tercet is {theirs / ours:.2f} times as fast")


def time_tercet(workload, rows, folder, flags):
    lines = [json.dumps({name: "".join(map(word, tokens)) for name, tokens in row.items()}) for row in rows]
    (folder / "train.jsonl").write_text("\n".join(lines))
    (folder / "eval.jsonl").write_text(lines[0])
    settings = {"data_path": folder / "train.jsonl", "eval_data_path": folder / "eval.jsonl"}
    settings["data_split"] = ",".join(str(int(workload.step == step)) for step in ("sft", "reward", "rlhf"))
    if workload.step == "rlhf":
        settings |= {"actor_model_name_or_path": folder / "policy", "reward_model_name_or_path": folder / "scorer"}
        settings |= dict.fromkeys(("per_device_generation_batch_size", "per_device_training_batch_size"), workload.rows)
        settings["max_answer_seq_len"] = workload.answer_tokens
    else:
        settings["model_name_or_path"] = folder / ("policy" if workload.step == "sft" else "scorer")
        settings["per_device_train_batch_size"] = workload.rows
    command = [sys.executable, "-m", "tercet", workload.step, f"--output_dir={folder / 'tercet'}"]
    usage = execute([*command, *(f"--{key}={value}" for key, value in settings.items()), *flags], folder)
    steps = [json.loads(line) for line in (folder / "tercet" / "metrics.jsonl").read_text().splitlines()]
    return steps[2:], usage


def time_trl(workload, rows, folder, python, tuned):
    order = [row for batch in batches(len(rows), workload.rows, StepConfig.seed, len(rows)) for row in batch]
    warm_up, timed = [rows[i] for i in order[: workload.rows]], [rows[i] for i in order[workload.rows :]]
    if tuned:
        columns = {"rlhf": ["prompt"], "sft": ["prompt", "chosen"], "reward": ["prompt", "chosen", "rejected"]}
        timed.sort(key=lambda row: sum(len(row[column]) for column in columns[workload.step]))
    job = {name: str(folder / name) for name in ("policy", "scorer", "output", "result")}
    job |= {"step": workload.step, "answer_tokens": workload.answer_tokens, "tuned": tuned}
    job["batches"] = [warm_up] + [timed[n : n + workload.rows] for n in range(0, len(timed), workload.rows)]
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


def report(title, steps, usage):
    seconds, resident = usage
    means = {key: fmean(step[key] for step in steps) for key in steps[0] if key.endswith("_seconds")}
    each = means.pop("perf/step_seconds")
    print(f"{title}: {each:.2f} s per update (mean of {len(steps)})")
    for key, mean in means.items():
        print(f"  {key.removeprefix('perf/').removesuffix('_seconds'):<14}{mean:8.2f} s")
    if "perf/tokens_per_second" in steps[0]:
        tokens = fmean(step["perf/tokens_per_second"] * step["perf/step_seconds"] for step in steps)
        print(f"  {tokens:,.0f} real tokens per update, {tokens / each:,.0f} per second")
    print(f"  peak memory {steps[-1].get('perf/peak_memory_gib', resident):.1f} GiB")
    print(f"  {seconds - each * len(steps):.0f} s outside the timed updates: start-up, warm-up, evaluation and saving")
    return each


if __name__ == "__main__":
    main()
