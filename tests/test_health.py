"""Step 3's measures, its warnings, and its best actor."""

import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_resume import assert_identical, crash, interrupted

from tercet.algorithms import diagnostics
from tercet.runtime.health import Health
from tercet.runtime.results import Results, read_best, read_results
from tercet.stages.rlhf import evaluation

FUNCTIONS = """
def brevity(prompts, answers, rows):
    return [-len(answer) / 10 for answer in answers]

def says_it(prompts, answers, rows):
    return [answer.strip().startswith("I") - len(answer) / 10 for answer in answers]
"""
STEADY = {
    "reward/mean": 1.0,
    "kl/sequence": 3.0,
    "actor/entropy": 1.0,
    "rollout/answer_length": 60.0,
    "rollout/finished_share": 0.9,
    "rollout/repetition": 0.05,
    "rollout/same_answer_share": 0.0,
}
MODEL, FUNCTION = {"reward_model_name_or_path": "scorer"}, {"reward_fn": ["numeric"]}


@pytest.fixture
def grpo(flags, tmp_path):
    """With no reward model, and so with no KL penalty and no reference."""
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    settings = {"reward_model_name_or_path": None, "critic_learning_rate": None, "actor_learning_rate": 3e-3}
    settings |= {"advantage": "grpo", "num_samples_per_prompt": 4, "lr_scheduler_type": "constant", "max_steps": 14}
    return flags["rlhf"] | settings | tiny.batch("rlhf", 32) | {"reward_fn": f"{tiny.REWARDS}:length"}


def warnings_of(rows, flags=MODEL):
    return list(
        Health(Results(Path(), flags, [{"step": n} | row for n, row in enumerate(rows, 1)], [])).warnings.values()
    )


def printed_warnings(capsys):
    return [line[10:] for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]


def test_the_measures_on_known_cases():
    assert diagnostics.repetition([[1, 2, 3, 4, 5], [1, 2, 3, 4], [7], []]) == 0
    assert diagnostics.repetition([[1, 2] * 5]) == 5 / 7
    returns, mask = torch.tensor([[1.0, 3.0, 99.0]]), torch.tensor([[True, True, False]])
    for values, expected in (([6.0, 8.0, 0.0], 1), ([2.0, 2.0, 5.0], 0), ([3.0, 1.0, 0.0], -3)):
        assert diagnostics.explained_variance(torch.tensor([values]), returns, mask) == expected
    assert diagnostics.explained_variance(returns, torch.ones(1, 3), mask) is None


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1))
def test_the_same_answer_share_counts_pairs_of_different_prompts(rows):
    same = [a == b for p, a in rows for q, b in rows if p != q]
    assert diagnostics.same_answer_share(*zip(*rows, strict=True)) == (sum(same) / len(same) if same else None)


@pytest.mark.parametrize(
    ("change", "words", "also_for_a_function"),
    [
        ({"kl/sequence": 40.0}, "KL has run away", True),
        ({"rollout/repetition": 0.6}, "repetition", True),
        ({"rollout/finished_share": 0.1}, "--missing_eos_penalty", True),
        ({"rollout/answer_length": 1.0}, "almost nothing", True),
        ({"rollout/same_answer_share": 0.9}, "into one", True),
        ({"rollout/answer_length": 3.0}, "almost nothing", False),
        ({"rollout/answer_length": 400.0}, "--length_penalty", False),
        ({"rollout/answer_length": 5.0, "rollout/same_answer_share": 1.0}, "into one", False),
        ({"actor/entropy": 0.02}, "entropy", False),
    ],
)
def test_a_lasting_change_warns_once_and_one_odd_rollout_does_not(change, words, also_for_a_function):
    lasting = [STEADY] * 10 + [STEADY | change] * 30
    (warning,) = warnings_of(lasting)
    assert words in warning
    assert " --" in warning
    assert len(warnings_of(lasting, FUNCTION)) == also_for_a_function
    assert not warnings_of([STEADY] * 10 + [STEADY | change] + [STEADY] * 10)


def test_a_kl_that_was_asked_for_and_the_noise_of_a_long_run_do_not_warn():
    assert not warnings_of([STEADY | {"kl/sequence": 40.0}] * 20, MODEL | {"adaptive_kl_target": 30})
    rng = random.Random(0)
    for share in (0.3, 0.5, 0.7, 0.9):
        finished = (sum(rng.random() < share for _ in range(16)) / 16 for _ in range(2000))
        assert not warnings_of([STEADY | {"rollout/finished_share": value} for value in finished])


def test_the_judge_must_fall_by_more_than_its_noise_while_the_reward_climbs():
    def judged(*scores):
        return warnings_of([{"eval/reward": r, "eval/judge": j, "eval/judge_error": 0.1} for r, j in scores])

    assert "since step 2" in judged((0, 0), (1, 1), (2, 0.5))[0]
    assert not judged((0, 0), (1, 1), (2, 0.8))
    assert not judged((1, 1), (0, 0))


def test_a_gamed_reward_warns_and_says_the_same_after_a_resume(grpo, tmp_path, monkeypatch, capsys):
    settings = grpo | {"eval_reward_fn": f"{tmp_path}/functions.py:brevity", "eval_interval": 2}
    rows = tiny.run("rlhf", **settings)
    gamed, collapsed = printed_warnings(capsys)
    assert "eval/judge fell" in gamed
    assert "--kl_coef" in gamed
    assert "collapsed" in collapsed
    best = max((row for row in rows[1:] if "eval/judge" in row), key=lambda row: row["eval/judge"])
    assert read_best(tmp_path / "out")["step"] == best["step"] < 14
    assert f"after {best['step']} steps" in (tmp_path / "out/actor_best/README.md").read_text()
    assert "not healthy" in (tmp_path / "out/actor/README.md").read_text()

    settings["output_dir"] = tmp_path / "resumed"
    interrupted(monkeypatch, "rlhf", settings | {"save_interval": 7}, at=13, fault=crash, status="130")
    capsys.readouterr()
    tiny.run("rlhf", **settings)
    assert printed_warnings(capsys) == [gamed, collapsed]
    assert_identical(tmp_path / "resumed", tmp_path / "out")


def test_a_kl_that_runs_away_warns(grpo, capsys):
    tiny.run("rlhf", **grpo | {"max_steps": 10}, kl_coef=1e-3)
    assert "the KL has run away" in printed_warnings(capsys)[0]


def test_learning_a_short_checked_answer_does_not_warn(grpo, tmp_path, capsys):
    rows = tiny.run("rlhf", **grpo | {"reward_fn": f"{tmp_path}/functions.py:says_it", "max_steps": 40})
    assert rows[-1]["rollout/answer_length"] < rows[1]["rollout/answer_length"] / 3
    assert rows[-1]["rollout/same_answer_share"] > 0.7
    assert not printed_warnings(capsys)
    assert not (tmp_path / "out" / "actor_best").exists()


def test_healthy_ppo_does_not_warn_and_its_critic_learns(flags, tmp_path, capsys):
    rows = tiny.run("rlhf", **flags["rlhf"] | {"max_steps": 16, "critic_learning_rate": 3e-3}, kl_coef=0.2)
    assert not printed_warnings(capsys)
    explained = [value for _, value in read_results(tmp_path / "out").series("critic/explained_variance")]
    assert len(explained) == 16
    assert sum(explained[-4:]) / 4 > max(0.2, explained[0])
    assert {"actor/entropy", "rollout/repetition", "rollout/finished_share"} <= rows[-1].keys()


@pytest.mark.parametrize(("stage", "lora", "backend"), [(0, 0, "deepspeed"), (3, 0, "fast"), (3, 4, "fast")])
def test_the_best_actor_is_that_steps_and_exporting_it_changes_nothing(stage, lora, backend, grpo, tmp_path):
    settings = grpo | {"actor_zero_stage": stage, "actor_lora_dim": lora, "rollout_backend": backend}
    settings |= tiny.batch("rlhf", 8) | {"max_steps": 3, "deepspeed_config": tiny.strict_zero3(tmp_path)}
    (tmp_path / "constant.py").write_text("def tie(prompts, answers, rows):\n    return [0.0] * len(rows)\n")
    tiny.run("rlhf", **settings, eval_interval=1, eval_reward_fn=f"{tmp_path}/constant.py:tie")
    for folder, steps, role in (("plain", 3, "actor"), ("first", 1, "actor_best")):
        tiny.run("rlhf", **settings | {"output_dir": tmp_path / folder, "max_steps": steps})
        ours, expected = tiny.weights(tmp_path / "out" / role), tiny.weights(tmp_path / folder / "actor")
        torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def test_the_best_actor_outlives_a_crash_and_a_longer_run_but_not_its_run(grpo, tmp_path, monkeypatch):
    settings, out = grpo | tiny.batch("rlhf", 8) | {"max_steps": 2, "save_interval": 1}, tmp_path / "out"
    tiny.run("rlhf", **settings, eval_interval=2)
    record = read_best(out)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):  # in the middle of the next export
        save = evaluation.export
        patch.setattr(evaluation, "export", lambda *given: (save(*given), crash()))
        tiny.run("rlhf", **settings | {"max_steps": 3}, eval_reward_fn=f"{tiny.REWARDS}:warm")
    assert read_best(out) == record

    (out / "actor_best/best.json").write_text(json.dumps(record | {"score": 1e9}))
    tiny.run("rlhf", **settings | {"max_steps": 3})
    assert read_best(out)["step"] == 2
    assert not (out / "actor_best.partial").exists()
    tiny.run("rlhf", **settings | {"max_steps": 4}, eval_reward_fn=f"{tiny.REWARDS}:warm")
    assert (read_best(out)["step"], read_best(out)["metric"]) == (4, "eval/judge")

    with pytest.raises(SystemExit, match="2"):
        tiny.run("rlhf", **settings | {"actor_model_name_or_path": out / "actor_best"}, overwrite_output_dir=True)
    shutil.copytree(out / "actor_best", tmp_path / "kept")
    tiny.run("rlhf", **settings | {"actor_model_name_or_path": tmp_path / "kept"}, overwrite_output_dir=True)
    assert not (out / "actor_best").exists()
