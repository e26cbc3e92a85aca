"""Real launchers and real ranks. How a batch is split never changes the result."""

import pytest
import tiny

# Five rows a step on each of two ranks, and data that neither the steps nor the ranks divide evenly.

CASES = {
    "sft": ("torchrun x2", {"max_steps": None, "data_split": "1,0,0"}, {"per_device_train_batch_size": 5}),
    "reward": ("deepspeed x2", {"max_steps": None, "data_split": "0,1,0"}, {"per_device_train_batch_size": 5}),
    "dpo": ("torchrun x2", {"max_steps": None, "data_split": "0,1,0"}, {"per_device_train_batch_size": 5}),
    "rlhf": (
        "deepspeed x2",
        {"ppo_epochs": 2, "num_samples_per_prompt": 3},  # 9 answers, in minibatches of 8 and 1
        {"per_device_generation_batch_size": 4, "per_device_training_batch_size": 4},
    ),
}


@pytest.mark.parametrize("step", CASES)
def test_any_split_over_micro_batches_and_ranks_gives_the_same_run(step, world, flags, tmp_path):
    launcher, extra, per_device = CASES[step]
    data = {"data_path": tiny.write_rows(tmp_path / "data.jsonl", tiny.read_rows(world.pairs)[:21])}
    data["eval_data_path"] = tiny.write_rows(tmp_path / "eval.jsonl", tiny.read_rows(world.pairs)[21:24])
    settings = flags[step] | data | extra
    one_rank = settings | {name: 2 * size for name, size in per_device.items()}
    tiny.run(step, **one_rank)
    tiny.run(step, **one_rank | {"output_dir": tmp_path / "small"}, max_tokens_per_micro_batch=40)
    tiny.assert_same_run(tmp_path / "small", tmp_path / "out")
    two_ranks = settings | per_device | {"output_dir": tmp_path / "two", "max_tokens_per_micro_batch": 64}
    result = tiny.launch(launcher, step, **two_ranks)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 x cpu") == 1
    tiny.assert_same_run(tmp_path / "two", tmp_path / "out")


@pytest.mark.parametrize(("backend", "dtype", "stage"), [("fast", "bf16", 2), ("deepspeed", "fp32", 0)])
def test_ranks_draw_different_samples(backend, dtype, stage, flags, tmp_path):
    same = tiny.write_rows(tmp_path / "same.jsonl", [{"prompt": "How was the zoo?"}] * 16)
    stages = {"actor_zero_stage": stage, "critic_zero_stage": 1, "rollout_backend": backend, "eval_data_path": same}
    result = tiny.launch("torchrun x2", "rlhf", **flags["rlhf"], **stages, dtype=dtype)
    assert result.returncode == 0, result.stderr
    answers = [row["answer"] for row in tiny.read_rows(tmp_path / "out" / "samples.jsonl")[:16]]
    assert sum(first != second for first, second in zip(answers[:8], answers[8:], strict=True)) >= 6


@pytest.mark.parametrize(
    ("launcher", "step"), [("python", "rlhf"), ("tercet", "sft"), ("deepspeed", "reward"), ("deepspeed module", "sft")]
)
def test_each_launcher_trains_without_the_libraries_chatter(launcher, step, flags, tmp_path):
    result = tiny.launch(launcher, step, **flags[step])
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out" / "tercet.json").exists()
    assert "step 2/2  0:00:00 left" in result.stdout
    if "deepspeed" not in launcher:  # the launcher itself logs before Tercet starts
        assert result.stderr == ""
        assert not [line for line in result.stdout.splitlines() if line.startswith(("[", "Using"))]


def test_a_mistake_on_two_ranks_is_reported_once_with_status_2(flags):
    result = tiny.launch("deepspeed x2", "sft", **flags["sft"] | {"data_path": "nowhere.jsonl"})
    assert result.returncode == 2
    assert result.stderr.count("There is no file nowhere.jsonl") == 1
    assert "Traceback" not in result.stderr
