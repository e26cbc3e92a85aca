"""Flags, config files, and the messages for mistakes."""

import itertools
import re
import sys
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from tercet import cli
from tercet.config.errors import UsageError
from tercet.config.parse import parse
from tercet.config.rlhf import OldLogprobs, RlhfConfig
from tercet.config.supervised import SftConfig
from tercet.models import loading
from tercet.stages.rlhf.algorithm import resolve

REQUIRED = {"data_path": ("d",), "actor_model_name_or_path": "a", "reward_model_name_or_path": "r"}
PASS, DETACHED, SAMPLER = OldLogprobs.RECOMPUTED, OldLogprobs.DETACHED, OldLogprobs.SAMPLER


@pytest.mark.parametrize(
    ("step", "change", "words"),
    [
        ("sft", {"data_path": "nowhere.jsonl"}, ["no file nowhere.jsonl", "Check the path"]),
        ("sft", {"model_name_or_path": "./nowhere"}, ["no model folder ./nowhere"]),
        ("sft", {"config": "nowhere.yaml"}, ["nowhere.yaml"]),
        ("sft", {"learning_rat": 1}, ["--learning_rat", "--learning_rate"]),
        ("sft", {"learning_rate": "nan"}, ["--learning_rate", "finite"]),
        ("sft", {"max_seq_len": 129}, ["--max_seq_len 129", "context of 128"]),
        ("sft", {"max_seq_len": 3}, ["No training row", "last question too long"]),
        ("sft", {"data_split": "0,1,0"}, ["empty share", "--data_split 1,0,0"]),
        ("sft", {"data_split": "1,1e9,0"}, ["is empty", "--data_split 1,0,0"]),
        ("sft", {"data_split": "1,1"}, ["three weights"]),
        ("sft", {"model_name_or_path": "{reward}"}, ["not a causal language model"]),
        ("reward", {"data_path": "{prompts}"}, ["no `chosen`", "Its columns are prompt", "rename"]),
        ("rlhf", {"max_prompt_seq_len": 100, "max_answer_seq_len": 29}, ["context of 128", "add up to at most 128"]),
        ("rlhf", {"recompute_old_log_prob": "false", "ppo_epochs": 2}, ["--ppo_epochs is 2", "log_prob auto"]),
        ("rlhf", {"reward_model_name_or_path": "{sft}"}, ["no score head", "step 2's output"]),
        ("rlhf", {"reward_model_name_or_path": None}, ["needs a reward model"]),
        ("rlhf", {"advantage": "grpo"}, ["only one", "--num_samples_per_prompt 8"]),
        ("rlhf", {"advantage": "rloo", "num_samples_per_prompt": 2, "kl_in": "reward"}, ["--kl_in loss"]),
        ("rlhf", {"loss_mode": "gpg", "generation_batches": 2}, ["on-policy only", "feeds 2 updates"]),
        ("rlhf", {"kl_in": "loss", "kl_estimator": "k1"}, ["gradient is zero", "k3"]),
        ("rlhf", {"loss_mode": "gspo", "generation_batches": 2, "recompute_old_log_prob": "false"}, ["more narrowly"]),
        ("rlhf", {"loss_mode": "ppo"}, ["no --loss_mode ppo", "vanilla, gspo"]),
        ("rlhf", {"tis_imp_ratio_cap": 3, "rollout_backend": "deepspeed"}, ["records none"]),
        ("rlhf", {"recompute_old_log_prob": "false", "rollout_backend": "deepspeed"}, ["records none"]),
        ("rlhf", {"tis_imp_ratio_cap": 0.5, "tis_mode": "mask"}, ["leaves out 1"]),
        ("rlhf", {"adaptive_kl_target": 1, "kl_coef": 0}, ["--kl_coef to start from"]),
        ("rlhf", {"reward_weights": [1, 2]}, ["2 weights for 1 parts"]),
        ("rlhf", {"reward_fn": "nowhere.py:f"}, ["no reward function nowhere.py:f"]),
        ("rlhf", {"reward_fn": f"{tiny.REWARDS}:nothing"}, ["has no function nothing"]),
        ("rlhf", {"reward_label": "GOOD"}, ["has the labels LABEL_0"]),
        ("rlhf", {"unsupervised_dataset_name": "nowhere.txt"}, ["no file nowhere.txt"]),
        ("rlhf", {"temperature": 0}, ["--temperature", "above 0"]),
    ],
)
def test_a_mistake_ends_with_status_2_before_weights_load(step, change, words, world, flags, capsys, monkeypatch):
    monkeypatch.setattr(loading, "_load", lambda *_: pytest.fail("weights were loaded"))
    change = {key: value.format(**vars(world)) if isinstance(value, str) else value for key, value in change.items()}
    with pytest.raises(SystemExit) as stop:
        tiny.run(step, **flags[step] | change)
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert all(word in message for word in words), message
    assert not flags[step]["output_dir"].exists()


@pytest.mark.parametrize(
    ("choice", "with_sampler", "without_sampler"),
    [
        ("auto", [DETACHED, PASS, PASS], [PASS, PASS, PASS]),
        ("true", [PASS, PASS, PASS], [PASS, PASS, PASS]),
        ("false", [DETACHED, SAMPLER, None], [None, None, None]),
    ],
)
def test_the_table_of_old_logprobs(choice, with_sampler, without_sampler):
    def resolved(shape, sampler, needed=True):
        try:
            return RlhfConfig(**REQUIRED, **shape, recompute_old_log_prob=choice).old_logprobs(2, sampler, needed)
        except UsageError:
            return None

    shapes = [{}, {"generation_batches": 2}, {"ppo_epochs": 2}]
    assert [resolved(shape, True) for shape in shapes] == with_sampler
    assert [resolved(shape, False) for shape in shapes] == without_sampler
    assert resolved({}, False, needed=False) == with_sampler[0]


@given(st.integers(2, 5000), st.none() | st.integers(1, 3000), st.none() | st.integers(1, 3000))
def test_default_lengths_shrink_and_given_ones_stay(context, prompt, answer):
    config = RlhfConfig(**REQUIRED, max_prompt_seq_len=prompt, max_answer_seq_len=answer)
    if (prompt or 1) + (answer or 1) > context:
        with pytest.raises(UsageError):
            config.fitted_to(context)
        return
    fitted = config.fitted_to(context)
    lengths = fitted.max_prompt_seq_len, fitted.max_answer_seq_len
    assert lengths == (prompt or lengths[0], answer or lengths[1])
    assert sum(lengths) == min(context, (prompt or 1024) + (answer or 1024))


def test_a_flag_beats_the_file_and_the_file_is_checked(tmp_path):
    file = tmp_path / "run.yaml"
    text = "data_path: [a, b]\nseed: 1\nlearning_rate: 1e-4\nenable_tensorboard: false\nsystem_prompt: '--hi'\n"
    file.write_bytes((text + "data_split: [1, 2, 3]\nchat_template_kwargs: {a: true}").encode("utf-8-sig"))
    config = parse(SftConfig, ["--seed", "2", "--config", str(file), "--model_name_or_path", "m"], "sft")
    assert (config.data_path, config.seed, config.learning_rate) == (("a", "b"), 2, 1e-4)
    assert (config.enable_tensorboard, config.system_prompt) == (False, "--hi")
    assert (config.split_weights(), config.template_variables()) == ([1, 2, 3], {"a": True})
    file.write_text("output_dir: ~/run\ndata_path: ./d\nmodel_name_or_path: m")
    config = parse(SftConfig, ["--config", str(file)], "sft")
    assert (config.output_dir, config.data_path) == (str(Path.home() / "run"), ("./d",))
    with pytest.raises(UsageError, match="Write --data_path A B"):
        parse(SftConfig, ["--data_path", "a", "--data_path=b"], "sft")
    file.write_text("seed: 1\nseed: 2")
    with pytest.raises(UsageError, match="sets seed twice"):
        parse(SftConfig, ["--config", str(file)], "sft")
    file.write_text("learning_rat: 1")
    with pytest.raises(UsageError, match="Did you mean learning_rate"):
        parse(SftConfig, ["--config", str(file)], "sft")


def test_the_plan_names_flags_with_no_effect_and_a_rollout_that_grew(flags, capsys):
    tiny.run("rlhf", **flags["rlhf"], num_train_epochs=3, dual_clip=2, per_device_generation_batch_size=3)
    plan = capsys.readouterr().out
    assert all(text in plan for text in ("no effect --num_train_epochs", "no effect --dual_clip", "grown from 3"))
    assert "shortcut: no old-log-prob pass" in plan


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({"advantage": "grpo", "num_samples_per_prompt": 2, "gamma": 0.9}, "gamma critic_learning_rate"),
        ({"loss_mode": "cispo", "ppo_epochs": 2, "dual_clip": 2, "clip_ratio_high": 0.3}, "dual_clip"),
        ({"kl_coef": 0, "kl_estimator": "k2", "ema_decay": 0.5, "unsup_coef": 1}, "kl_estimator ema_decay unsup_coef"),
        ({"rollout_backend": "deepspeed", "tis_mode": "sequence"}, "tis_mode"),
    ],
)
def test_exactly_the_flags_that_the_algorithm_does_not_use_are_named(settings, idle, flags, capsys):
    tiny.run("rlhf", **flags["rlhf"] | settings)
    assert set(re.findall(r"no effect --(\w+)", capsys.readouterr().out)) == set(idle.split())


def test_help_loads_no_heavy_library():
    result = tiny.shell([sys.executable, "-X", "importtime", "training/step3_rlhf/main.py", "--help"])
    assert result.returncode == 0
    assert "--recompute_old_log_prob" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "tyro" in imported
    assert not imported & {"torch", "transformers", "deepspeed", "datasets"}


def test_every_recipe_has_valid_flags():
    for step, folder in tiny.FOLDERS.items():
        recipes = sorted((tiny.ROOT / "training" / folder / "configs").glob("*.yaml"))
        assert recipes
        for recipe in recipes:
            config = parse(cli.COMMANDS[step][0], ["--config", str(recipe), "--data_path", "d"], step)
            assert config.name == step
            assert step != "rlhf" or resolve(config, 8, sampler_has_logprobs=True)


def test_imports_run_one_way():
    layers = ["cli", "tools", "stages", "rollout", "models", "data", "runtime", "config"]
    source = tiny.ROOT / "src" / "tercet"
    banned = [(low, f"tercet.{high}") for high, low in itertools.combinations(layers, 2)]
    banned += [("algorithms", f"tercet.{layer}") for layer in layers]
    for package, name in banned:
        assert not [file for file in (source / package).rglob("*.py") if f"from {name}" in file.read_text()], name
