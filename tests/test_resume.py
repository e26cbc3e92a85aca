"""Checkpoints, signals, and what is left when something gives out."""

import json
import resource
import shutil
import signal
import time

import psutil
import pytest
import tiny
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tercet.runtime.log import RunLog

STEPS = ["sft", "reward", "dpo", "rlhf"]


@pytest.fixture
def whole(flags, tmp_path):
    """Settings that give a run as much state as it can have."""
    (tmp_path / "plain.txt").write_text("The show was over.\n\nWe went home, and it rained.\n\nSo it goes.")
    stateful = {"enable_ema": True, "adaptive_kl_target": 1, "adaptive_kl_horizon": 16, "ppo_epochs": 2}
    flags["rlhf"] |= stateful | {"unsupervised_dataset_name": tmp_path / "plain.txt", "max_prompt_seq_len": 20}
    return {step: flags[step] | {"max_steps": 5, "warmup_ratio": 0.3, "eval_interval": 2} for step in STEPS}


def interrupted(monkeypatch, step, settings, at, fault=lambda: signal.raise_signal(signal.SIGTERM), status="143"):
    scalars = RunLog.scalars
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=status):
        patch.setattr(RunLog, "scalars", lambda log, n, metrics: (scalars(log, n, metrics), n == at and fault()))
        tiny.run(step, **settings)


def crash():
    raise KeyboardInterrupt


def assert_identical(folder, expected):
    tiny.assert_same_run(folder, expected)
    for file in expected.rglob("model.safetensors"):
        ours = tiny.weights(folder / file.parent.relative_to(expected))
        torch.testing.assert_close(ours, tiny.weights(file.parent), atol=0, rtol=0)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("dtype", "stage", "lora"),
    [("fp32", 0, 0), ("bf16", 0, 0), ("fp32", 1, 4), ("bf16", 2, 0), ("fp32", 3, 0), ("bf16", 3, 4)],
)
def test_stopping_and_resuming_is_bit_exact(step, dtype, stage, lora, whole, tmp_path, monkeypatch):
    settings = whole[step] | tiny.for_each_model(step, zero_stage=stage, lora_dim=lora) | {"dtype": dtype}
    tiny.run(step, **settings)
    settings["output_dir"] = tmp_path / "resumed"
    interrupted(monkeypatch, step, settings, at=1)
    interrupted(monkeypatch, step, settings | {"save_interval": 3}, at=4, fault=crash, status="130")
    tiny.run(step, **settings)
    assert_identical(tmp_path / "resumed", tmp_path / "out")
    board = EventAccumulator(str(tmp_path / "resumed" / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("perf/step_seconds")] == [1, 2, 3, 4, 5]
    assert sorted(path.name for path in (tmp_path / "resumed" / "checkpoints").iterdir()) == ["step_3", "step_5"]


def test_a_run_resumes_on_other_ranks_at_other_stages(whole, tmp_path, monkeypatch):
    cases, strict = list(zip(STEPS, [3, 2, 1, 3], [0, 4, 0, 4], strict=True)), tiny.strict_zero3(tmp_path)
    on_two, again = [], []
    for step, stage, lora in cases:
        settings = whole[step] | tiny.for_each_model(step, lora_dim=lora) | tiny.batch(step, 5)
        tiny.run(step, **settings | {"output_dir": tmp_path / f"{step}_unbroken"})
        settings |= {"output_dir": tmp_path / step}
        interrupted(monkeypatch, step, settings, at=2)
        sharded = settings | tiny.for_each_model(step, zero_stage=stage) | {"deepspeed_config": strict}
        on_two.append((step, sharded | {"save_interval": 2}))
        again.append((step, settings, sharded))
    assert tiny.on_two_ranks(on_two).stdout.count("from step 2") == len(cases)
    for step, settings, sharded in again:
        tiny.assert_same_run(tmp_path / step, tmp_path / f"{step}_unbroken")
        shutil.rmtree(tmp_path / step / "checkpoints" / "step_5")
        (tmp_path / step / "tercet.json").unlink()
        shutil.copytree(tmp_path / step, tmp_path / f"{step}_two")
        shutil.copytree(tmp_path / step, sharded.setdefault("copy", tmp_path / f"{step}_again"))
        tiny.run(step, **settings)  # back on one rank, from what two have saved
        tiny.assert_same_run(tmp_path / step, tmp_path / f"{step}_unbroken")
    tiny.on_two_ranks([(step, sharded | {"copy": None, "output_dir": sharded["copy"]}) for step, _, sharded in again])
    for step in STEPS:
        assert_identical(tmp_path / f"{step}_again", tmp_path / f"{step}_two")


def test_checkpoints_come_by_the_clock_and_a_finished_run_can_be_made_longer(flags, tmp_path, monkeypatch, capsys):
    settings = flags["sft"] | {"lr_scheduler_type": "constant"}
    tiny.run("sft", **settings | {"max_steps": 4, "output_dir": tmp_path / "unbroken"})
    assert not (tmp_path / "unbroken" / "checkpoints").exists()
    tiny.run("sft", **settings, save_minutes=1e-9)
    with pytest.raises(SystemExit, match="2"):
        tiny.run("sft", **settings, dtype="bf16")
    interrupted(monkeypatch, "sft", settings | {"max_steps": 4}, at=3)
    tiny.run("sft", **settings | {"max_steps": 4}, overwrite_output_dir=True)
    assert "from step 3" in capsys.readouterr().out
    torch.testing.assert_close(tiny.weights(tmp_path / "out"), tiny.weights(tmp_path / "unbroken"), atol=0, rtol=0)


def test_an_unfinished_run_is_safe_from_other_settings(whole, tmp_path, monkeypatch, capsys):
    interrupted(monkeypatch, "sft", whole["sft"], at=3)
    for change, words in [
        ({"seed": 5}, "differs in: seed."),
        ({"dtype": "bf16"}, "differs in: dtype."),
        ({"per_device_train_batch_size": 3}, "global batch of 16"),
        ({"max_steps": 2}, "has reached step 3"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            tiny.run("sft", **whole["sft"] | change)
        assert words in capsys.readouterr().err
    halves = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "overwrite_output_dir": True}
    tiny.run("sft", **whole["sft"], **halves)
    assert "from step 3" in capsys.readouterr().out
    assert len(tiny.run("sft", **whole["sft"], seed=5, overwrite_output_dir=True)) == 6
    assert not (tmp_path / "out" / "checkpoints").exists()


def test_an_edited_template_is_noticed_and_can_be_resumed_with_on_request(world, whole, tmp_path, monkeypatch, capsys):
    model = shutil.copytree(world.sft, tmp_path / "model")
    settings = whole["sft"] | {"model_name_or_path": model}
    interrupted(monkeypatch, "sft", settings, at=2)
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("Human", "User"))
    with pytest.raises(SystemExit, match="2"):
        tiny.run("sft", **settings)
    assert "differs in: models" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        tiny.run("sft", **settings, resume_with_changes=True, lora_dim=2)
    steps = tiny.run("sft", **settings | {"learning_rate": 0.0}, resume_with_changes=True)
    assert [step["train/learning_rate"] > 0 for step in steps[2:]] == [True, False, False, False]


def test_a_failed_export_can_be_tried_again_and_leaves_no_stale_adapter(flags, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        interrupted(
            monkeypatch,
            "sft",
            flags["sft"] | {"lora_dim": 2},
            2,
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1])),
            "1",
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "out" / "adapter").exists()
    tiny.run("sft", **flags["sft"])
    assert not (tmp_path / "out" / "adapter").exists()


def test_a_cut_off_checkpoint_is_passed_over_or_else_named(whole, tmp_path, monkeypatch, capsys):
    tiny.run("sft", **whole["sft"] | {"output_dir": tmp_path / "unbroken"})
    interrupted(monkeypatch, "sft", whole["sft"] | {"save_interval": 1}, at=3)
    shutil.copytree(tmp_path / "out", tmp_path / "all_cut")
    for folder in ("out/checkpoints/step_3", "all_cut/checkpoints/step_3", "all_cut/checkpoints/step_2"):
        file = tmp_path / folder / "model-00000.safetensors"
        file.write_bytes(file.read_bytes()[:-999] + bytes(999 * folder.endswith("3")))
    tiny.run("sft", **whole["sft"])
    assert "step_3 is cut off" in capsys.readouterr().out
    assert_identical(tmp_path / "out", tmp_path / "unbroken")
    with pytest.raises(SystemExit, match="2"):
        tiny.run("sft", **whole["sft"] | {"output_dir": tmp_path / "all_cut"})
    assert "no whole checkpoint before it" in capsys.readouterr().err


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint(whole, tmp_path, monkeypatch, capsys):
    limits, settings = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        whole["sft"] | {"save_interval": 1, "save_total_limit": 1},
    )
    try:
        interrupted(
            monkeypatch,
            "sft",
            settings,
            3,
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1])),
            "1",
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Earlier checkpoints are intact. Make room" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out" / "checkpoints").iterdir()] == ["step_2"]
    assert len(tiny.run("sft", **settings)) == 6


@pytest.mark.parametrize(("stage", "lora"), [(0, 0), (3, 4)])
def test_a_loss_that_is_not_finite_names_the_model_and_spoils_no_checkpoint(stage, lora, flags, tmp_path, capsys):
    settings = {"critic_learning_rate": 1e30, "critic_zero_stage": stage, "critic_lora_dim": lora, "max_steps": 5}
    with pytest.raises(SystemExit, match="1"):
        tiny.run("rlhf", **flags["rlhf"] | settings, save_interval=1)
    assert "The critic's loss or gradient is not finite in update 2" in capsys.readouterr().err
    (folder,) = (tmp_path / "out" / "checkpoints").iterdir()
    assert all(x.isfinite().all() for file in folder.glob("*.safetensors") for x in tiny.load_file(file).values())


def test_a_stored_checkpoint_of_format_1_resumes(tmp_path, capsys):
    stored = shutil.copytree(tiny.ROOT / "tests" / "stored" / "format_1", tmp_path / "stored")
    settings = {
        "model_name_or_path": stored / "model",
        "data_path": stored / "data.jsonl",
        "output_dir": stored / "run",
    }
    last = tiny.run("sft", config=stored / "flags.yaml", **settings)[-1]
    assert "from step 2" in capsys.readouterr().out
    assert last["eval/loss"] == pytest.approx(json.loads((stored / "expected.json").read_text())["eval/loss"], abs=1e-5)


def started(command, folder):
    """A run on two ranks that has taken a few steps, and all its processes."""
    process = tiny.spawn(command)
    deadline = time.monotonic() + 120
    while not (folder / "metrics.jsonl").exists() or (folder / "metrics.jsonl").read_text().count("\n") < 4:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return process, psutil.Process(process.pid).children(recursive=True)


def ended(process, family):
    output = "".join(process.communicate(timeout=60))
    _, alive = psutil.wait_procs(family, timeout=10)
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    assert process.returncode != 0
    return output


@pytest.mark.parametrize(
    "how", ["SIGTERM to the script", "SIGTERM to deepspeed", "Ctrl-C", "a dead rank", "a dead launcher"]
)
def test_a_launched_run_that_is_ended_says_so_and_leaves_a_checkpoint_and_no_process(how, flags, tmp_path):
    settings = flags["sft"] | {"max_steps": 10**6, "save_interval": 2 if how == "a dead rank" else 0}
    script = ["env", "GPUS=2", f"PORT={tiny.free_port()}", tiny.ROOT / "scripts" / "one_node.sh", "sft"]
    process, family = started([*script, *tiny.as_flags(settings)], tmp_path / "out")
    if how == "SIGTERM to the script":
        process.terminate()
    elif how == "SIGTERM to deepspeed":
        family[0].terminate()
    elif how == "a dead launcher":
        next(each for each in family if "deepspeed.launcher.launch" in each.cmdline()).kill()
    elif how == "Ctrl-C":
        for each in (process, *family):
            each.send_signal(signal.SIGINT)
    else:
        next(each for each in family if "--local_rank=0" in each.cmdline()).kill()
    output = ended(process, family)
    assert ("Another rank has died" if how == "a dead rank" else "The same command resumes from there") in output
    assert list((tmp_path / "out" / "checkpoints").glob("step_*/state.json"))
