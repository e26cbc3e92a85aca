"""`tercet pipeline`. tests/test_demo.py runs a whole one in real processes."""

import os
import signal
import sys
import threading
from contextlib import redirect_stdout

import pytest
import tiny

from tercet import cli
from tercet.config.errors import UsageError
from tercet.config.pipeline import SECTIONS, parse_pipeline
from tercet.tools import pipeline
from tercet.tools.launch import launch


def configs(tmp_path, text, *flags):
    (tmp_path / "p.yaml").write_text(f"model_name_or_path: m\ndata_path: d\noutput_dir: o\n{text}")
    config = parse_pipeline(["--config", str(tmp_path / "p.yaml"), *flags])
    return [config.step(name) for name in SECTIONS]


@pytest.fixture
def run(world, tmp_path, monkeypatch, capsys):
    """Runs a tiny pipeline whose parts stay in this process. Returns its status and what it printed."""

    def status_of(arguments, count=1, stdout=None):
        try:
            with redirect_stdout(stdout or sys.stdout):
                cli.main(arguments)
        except SystemExit as stop:
            return stop.code
        return 0

    def run(*flags):
        settings = {"model_name_or_path": world.base, "data_path": world.pairs, "output_dir": tmp_path / "out"}
        status = status_of(["pipeline", *tiny.as_flags(settings | {"max_steps": 2, "max_answer_seq_len": 8}), *flags])
        return status, "".join(capsys.readouterr())

    monkeypatch.setattr(pipeline, "launch", status_of)
    return run


def test_keys_reach_the_steps_that_have_them(tmp_path):
    text = "seed: 1\nmax_steps: 5\ntemperature: 0.5\nreward: {seed: 2, max_steps: null, data_split: [0, 1, 0]}\n"
    text += "rlhf: {eval_data_path: [e, f], reward_fn: numeric, enable_tensorboard: false}\ncompare: {top_k: 3}"
    sft, reward, rlhf, compare = configs(tmp_path, text, "--learning-rate=0.1", "--rlhf.seed", "3")
    assert [(step.seed, step.max_steps) for step in (sft, reward, rlhf)] == [(1, 5), (2, None), (3, 5)]
    assert (sft.learning_rate, reward.learning_rate, reward.data_split) == (0.1, 0.1, "0,1,0")
    assert (sft.enable_tensorboard, rlhf.enable_tensorboard) == (True, False)
    assert (sft.model_paths, reward.model_paths, rlhf.model_paths) == (["m"], ["o/sft"], ["o/sft", "o/reward"])
    assert (compare.model_name_or_path, compare.output_dir) == (("o/sft", "o/rlhf/actor"), "o/compare")
    assert (compare.reward_model_name_or_path, compare.reward_fn) == ("o/reward", ("numeric",))
    assert (compare.data_path, compare.eval_data_path) == ((), ("e", "f"))
    assert (compare.temperature, compare.top_k, compare.seed, rlhf.top_k) == (0.5, 3, 3, 0)
    assert {step.seed for step in configs(tmp_path, text, "--seed", "9")} == {9}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sed: 1", "Did you mean seed"),
        ("rlhf: {learning_rate: 1}", "no flag of rlhf. Did you mean actor_learning_rate"),
        ("rlhf: {kl_coef: -1}", "In rlhf: --kl_coef"),
        ("sft: {seed: 1, seed: 2}", "twice under sft"),
        ("sft: 3", "no settings under sft"),
        ("reward: {output_dir: x}", "at the top"),
        ("reward: {data_path: null}", "no data for reward"),
        ("sft: {eval_data_path: e}", "would train on the prompts"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        configs(tmp_path, text)


def test_the_example_has_valid_flags():
    config = parse_pipeline(["--config", str(tiny.ROOT / "training" / "pipeline.yaml"), "--data_path", "d"])
    assert config.step("compare").max_answer_seq_len == config.step("rlhf").max_answer_seq_len == 64


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward.data_path {demonstrations}", "In reward: {demonstrations} has no `rejected`"),
        ("--rlhf.max_prompt_seq_len 125", "In rlhf: With --max_prompt_seq_len 125"),
        ("--sft.system_prompt " + "zq" * 15 + " --max_prompt_seq_len 30", "In rlhf: No training row is left"),
        ("--rlhf.advantage grpo", "In rlhf: --advantage grpo"),
        ("--compare.reward_fn nowhere.py:f", "In compare: There is no reward function"),
    ],
)
def test_a_later_steps_mistake_stops_the_first(flags, message, run, world, tmp_path):
    status, printed = run(*flags.format(**vars(world)).split())
    assert status == 2 and message.format(**vars(world)) in printed and printed.count("error:") == 1
    assert not (tmp_path / "out").exists()


def test_the_checks_foresee_the_rows_that_the_steps_take(run, tmp_path):
    def plan(printed):
        return [line for line in printed.splitlines() if line.startswith(("data", "rows", "format", "prompts"))]

    status, checked = run("--dry_run", "--learning_rate", "0.01")
    assert status == 0 and not (tmp_path / "out").exists(), checked
    status, real = run("--learning_rate", "0.01")
    assert status == 0 and plan(checked) == plan(real)
    assert "Step 3 has actor_learning_rate" in real


def test_it_skips_what_is_finished_and_resumes_what_is_not(run, tmp_path):
    out, fault = tmp_path / "out", tmp_path / "fault"
    (tmp_path / "f.py").write_text(
        "from os.path import exists\ndef f(prompts, answers, rows):\n"
        f"    assert not (exists({str(fault)!r}) and exists({str(out / 'rlhf/checkpoints/step_1')!r}))\n"
        "    return [0] * len(rows)\n"
    )
    flags = "--reward_fn", f"{tmp_path / 'f.py'}:f", "--rlhf.save_interval", "1"
    fault.touch()
    status, printed = run(*flags)
    assert status == 2 and "Step 3 of 3 (rlhf) ended with status 2" in printed and "The comparison:" not in printed
    fault.unlink()
    status, printed = run(*flags)
    assert status == 0 and printed.count("already holds") == 2 and "resume    from step 1" in printed
    page = (out / "report.html").read_text()
    assert all(f"Step {number}:" in page for number in (1, 2, 3)) and (out / "sft" / "report.html").exists()
    status, printed = run(*flags)
    assert status == 0 and printed.count("already holds") == 4 and "win rate" in printed


def test_a_signal_reaches_two_ranks_which_save(flags, tmp_path, capfd):
    metrics, ended = tmp_path / "out" / "metrics.jsonl", threading.Event()

    def signal_once_it_trains():
        while not ended.wait(0.1):
            if metrics.exists() and metrics.read_text().count("\n") > 1:
                return os.kill(os.getpid(), signal.SIGUSR1)

    threading.Thread(target=signal_once_it_trains).start()
    try:
        status = launch(["sft", *tiny.as_flags(flags["sft"] | {"max_steps": 2000})], 2)
    finally:
        ended.set()
    printed = capfd.readouterr()
    assert status == 128 + signal.SIGUSR1 and "2 x cpu" in printed.out and "Stopped by SIGUSR1" in printed.err
    assert list((tmp_path / "out" / "checkpoints").glob("step_*"))
