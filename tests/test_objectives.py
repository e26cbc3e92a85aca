"""Every loss, every advantage and DPO, on real engines. What is added to a table is tested here unasked."""

import json

import pytest
import tiny
import torch
import transformers

from tercet.algorithms.advantages import ADVANTAGES
from tercet.algorithms.losses import LOSSES
from tercet.runtime.ema import Ema
from tercet.tools import reviews

WARM = f"{tiny.REWARDS}:warm"


@pytest.fixture
def checked(flags):
    """A run with a function as its only reward."""
    return flags["rlhf"] | {"reward_model_name_or_path": None, "reward_fn": WARM}


def off_policy(name):
    return {"loss_mode": name, "ppo_epochs": 1 if LOSSES[name].on_policy_only else 2}


@pytest.mark.parametrize(
    "settings",
    [off_policy(name) for name in LOSSES] + [{"advantage": name, "num_samples_per_prompt": 4} for name in ADVANTAGES],
    ids=[*LOSSES, *ADVANTAGES],
)
def test_it_raises_held_out_reward_under_its_own_defaults(settings, checked, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", reviews.prompts(reviews.THINGS))
    batch = {"per_device_training_batch_size": 64, "max_steps": 25, "actor_learning_rate": 3e-3}
    first, *_, last = tiny.run("rlhf", **checked | settings | batch, eval_data_path=held_out)
    assert last["eval/reward"] > first["eval/reward"] + 0.2  # the standard error of the difference is under 0.06
    assert (tmp_path / "out" / "critic").exists() == (settings.get("advantage", "gae") == "gae")


def test_dpo_raises_held_out_reward(world, flags, checked, tmp_path):
    first, *_, last = tiny.run("dpo", **flags["dpo"] | {"max_steps": 30, "output_dir": tmp_path / "dpo"})
    assert (first["eval/loss"], first["eval/margin"]) == pytest.approx((0.693147, 0), abs=1e-5)
    assert last["eval/accuracy"] > 0.8
    before, after = (
        tiny.run(
            "rlhf", **checked | {"actor_model_name_or_path": actor, "eval_data_path": world.prompts, "output_dir": out}
        )
        for actor, out in ((world.sft, tmp_path / "a"), (tmp_path / "dpo", tmp_path / "b"))
    )
    assert after[0]["eval/reward"] > before[0]["eval/reward"] + 0.2


def test_dpos_loss_is_its_formula_on_the_last_answers(world, flags, tmp_path):
    rows = [
        row | {"prompt": row["prompt"] + row["rejected"] + row["prompt"]} for row in tiny.read_rows(world.pairs)[:4]
    ]
    logged = tiny.run("dpo", **flags["dpo"], beta=0.3, eval_data_path=tiny.write_rows(tmp_path / "eval.jsonl", rows))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    policy, reference = map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "out", world.sft))

    def gain(prompt, answer):
        start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(prompt + answer)["input_ids"]
        return (tiny.stock_logprobs(policy, ids) - tiny.stock_logprobs(reference, ids))[start - 1 :].sum()

    margins = torch.stack([gain(row["prompt"], row["chosen"]) - gain(row["prompt"], row["rejected"]) for row in rows])
    assert logged[-1]["eval/loss"] == pytest.approx(-(0.3 * margins).sigmoid().log().mean().item(), abs=1e-5)


def test_every_loss_obeys_the_weights_and_ignores_the_split_over_micro_batches_and_ranks(flags, tmp_path):
    text = tmp_path / "plain.txt"
    text.write_text("The show was over.\n\nWe went home, and it rained.")
    common = flags["rlhf"] | {"cov_share": 0.1, "clip_cov_low": 0.01, "max_prompt_seq_len": 20}
    cases = {name: common | off_policy(name) for name in LOSSES}
    extras = {"entropy_coef": 0.1, "unsupervised_dataset_name": text, "tis_mode": "sequence", "enable_ema": True}
    cases["extras"] = common | extras | {"advantage": "grpo", "num_samples_per_prompt": 2, "reward_fn": WARM}

    def sized(name, rows, folder):
        batch = {"per_device_generation_batch_size": rows, "per_device_training_batch_size": rows}
        return cases[name] | batch | {"output_dir": tmp_path / folder / name}

    tiny.on_two_ranks([("rlhf", sized(name, 3, "two") | {"max_tokens_per_micro_batch": 64}) for name in cases])
    for name in cases:
        tiny.run("rlhf", **sized(name, 6, "one"))
        tiny.assert_same_run(tmp_path / "two" / name, tmp_path / "one" / name)

    for name in LOSSES:
        once = {"max_steps": 1, "ppo_epochs": 1}
        off, one, half = (
            tiny.run("rlhf", **sized(name, 6, f"cap{cap}") | once, tis_imp_ratio_cap=cap)[1] for cap in (0, 2, 0.5)
        )
        assert "tis/mean_weight" not in off
        assert (one["tis/mean_weight"], one["tis/truncated_share"]) == pytest.approx((1, 0), abs=1e-4)
        assert (half["tis/mean_weight"], half["tis/truncated_share"]) == pytest.approx((0.5, 1))
        assert [one["actor/grad_norm"], 2 * half["actor/grad_norm"]] == pytest.approx(
            [off["actor/grad_norm"]] * 2, 1e-4
        )


def compared(settings, tmp_path, **change):
    """The metrics of a run without and with a change."""
    return (
        tiny.run("rlhf", **settings | extra | {"output_dir": tmp_path / str(n)}) for n, extra in enumerate([{}, change])
    )


@pytest.mark.parametrize(
    "kl",
    [
        {"kl_in": "reward"},
        {"kl_in": "reward", "kl_estimator": "k3"},
        {"kl_in": "loss"},
        {"kl_in": "loss", "kl_estimator": "k2"},
    ],
    ids=str,
)
def test_the_kl_term_holds_the_policy_back(kl, world, checked, tmp_path):
    settings = checked | kl | {"max_steps": 15, "actor_learning_rate": 3e-3, "advantage": "reinforce_pp"}
    settings |= {"per_device_training_batch_size": 64, "eval_data_path": world.prompts, "kl_coef": 1e-6}
    free, held = compared(settings, tmp_path, kl_coef=5)
    assert held[-1]["eval/kl"] < 0.6 * free[-1]["eval/kl"]


def test_a_kl_term_in_the_loss_needs_no_pass_under_deepspeeds_rollout(flags):
    _, first, second = tiny.run("rlhf", **flags["rlhf"], kl_in="loss", rollout_backend="deepspeed")
    assert first["perf/old_logprob_seconds"] == 0
    assert abs(first["kl/sequence"]) < 1e-4 < abs(second["kl/sequence"])


def test_the_adaptive_price_follows_the_logged_kl(flags):
    steps = tiny.run("rlhf", **flags["rlhf"] | {"max_steps": 3}, adaptive_kl_target=50, adaptive_kl_horizon=32)[1:]
    assert [step["kl/coef"] for step in steps] == pytest.approx([0.05, 0.045, 0.0405])


def test_a_target_kl_ends_the_epochs_early(flags, tmp_path):
    whole, early = compared(flags["rlhf"] | {"ppo_epochs": 4}, tmp_path, target_kl=1e-6)
    assert (whole[1]["ppo/updates"], early[1]["ppo/updates"]) == (4, 2)


def test_an_entropy_bonus_raises_the_entropy(checked, tmp_path):
    plain, bonus = compared(checked | {"max_steps": 10}, tmp_path, entropy_coef=3)
    assert bonus[-1]["actor/entropy"] > plain[-1]["actor/entropy"] + 0.2


def test_the_pretraining_loss_is_the_language_model_loss_and_is_learnt(world, checked, tmp_path):
    text = "The zoo was closed. " * 20
    settings = {"unsupervised_dataset_name": tiny.write_rows(tmp_path / "text.jsonl", [{"id": 1, "text": text}])}
    settings |= {"max_prompt_seq_len": 20, "per_device_training_batch_size": 1, "per_device_generation_batch_size": 1}
    steps = tiny.run("rlhf", **checked | settings | {"max_steps": 20}, unsup_coef=20, temperature=0.5)[1:]
    model = transformers.AutoModelForCausalLM.from_pretrained(world.sft)
    expected = -tiny.stock_logprobs(model, tiny.make_tokenizer().encode(text)[:44]).mean().item()
    assert steps[2]["actor/unsup_loss"] > steps[-1]["actor/unsup_loss"] + 1
    assert steps[2]["actor/unsup_loss"] == pytest.approx(expected, abs=1e-4)  # the first two warm the critic up


def test_the_ema_is_kept_in_fp32():
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    model.weight.data.fill_(1.0)
    ema = Ema(model, 0.992)
    model.weight.data.fill_(1.25)
    for _ in range(1000):
        ema.update()
    assert ema.slices["weight"].item() == pytest.approx(1.25 - 0.25 * 0.992**1000, abs=1e-5)


def test_the_ema_is_exported_and_does_not_outlive_its_run(world, flags, tmp_path):
    tiny.run("rlhf", **flags["rlhf"] | {"max_steps": 1}, enable_ema=True, ema_decay=0.75)
    start, end, average = (
        tiny.weights(path) for path in (world.sft, tmp_path / "out/actor", tmp_path / "out/actor_ema")
    )
    torch.testing.assert_close(average, {name: 0.75 * start[name] + 0.25 * end[name] for name in start})
    assert not average["lm_head.weight"].equal(end["lm_head.weight"])
    tiny.run("rlhf", **flags["rlhf"], overwrite_output_dir=True)
    assert not (tmp_path / "out/actor_ema").exists()


def test_the_margin_and_the_centring_penalty_reach_step_2(flags, tmp_path):
    def result(name, **settings):
        steps = tiny.run("reward", **flags["reward"] | {"output_dir": tmp_path / name, "max_steps": 20}, **settings)
        return steps[1]["train/loss"], abs(json.loads((tmp_path / name / "tercet.json").read_text())["reward_mean"])

    plain, margin, centred = result("plain"), result("margin", margin=2), result("centred", centering_coef=1)
    assert margin[0] > plain[0] + 1
    assert centred[1] < min(0.1, plain[1])
