"""Sharing rows out among the steps."""

from collections import Counter
from dataclasses import replace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from tercet.config.rlhf import RlhfConfig
from tercet.config.supervised import RewardConfig, SftConfig
from tercet.data.order import batches
from tercet.data.splits import select_rows


def three_configs(path, **settings):
    common = {"data_path": (str(path),), **settings}
    return (
        SftConfig(model_name_or_path="m", seed=1, **common),
        RewardConfig(model_name_or_path="m", seed=2, **common),
        RlhfConfig(actor_model_name_or_path="m", reward_model_name_or_path="m", seed=3, **common),
    )


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Each first question has two rows, of which one is a longer dialogue."""
    endings = ("", " Hm.\n\nHuman: More?\n\nAssistant:")
    prompts = [f"\n\nHuman: Question {n}\n\nAssistant:{ending}" for ending in endings for n in range(300)]
    rows = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in prompts]
    return tiny.write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)


@given(st.tuples(*[st.integers(1, 9)] * 3))
def test_the_shares_never_overlap_and_a_prompt_stays_on_one_side(pairs, weights):
    selections = [select_rows(config, []) for config in three_configs(pairs, data_split=",".join(map(str, weights)))]
    assert list(selections[0].held_out) == list(selections[1].held_out) == list(selections[2].held_out)
    sides = [selection.train for selection in selections] + [selections[0].held_out]
    assert sum(map(len, sides)) == 600
    assert sum(len({row.questions[0] for row in side}) for side in sides) == 300
    for side, weight in zip(sides, weights, strict=False):
        assert len(side) / 570 == pytest.approx(weight / sum(weights), abs=0.08)


def test_without_the_flag_only_pairs_are_cut_and_step_3_asks_the_earlier_steps(pairs, tmp_path):
    sft, reward, rlhf = three_configs(pairs)
    earlier = select_rows(sft, []).shares + select_rows(reward, []).shares
    assert [(share.start, share.end) for share in earlier] == [(0, 0.2), (0.2, 0.6)]
    assert len(select_rows(rlhf, []).train) == 570
    moved = tmp_path / "moved.jsonl"
    moved.write_bytes(pairs.read_bytes())
    assert select_rows(replace(rlhf, data_path=(str(moved),)), earlier).shares[0].start == 0.6
    assert "warning" not in dict(select_rows(rlhf, earlier).notes)
    assert "overlaps what reward" in dict(select_rows(replace(rlhf, data_split="1,1,1.5"), earlier).notes)["warning"]
    assert "also trained on" in dict(select_rows(replace(sft, eval_data_path=(str(pairs),)), []).notes)["warning"]
    answers = tiny.write_rows(
        tmp_path / "sft.jsonl", [{"prompt": "", "chosen": str(n), "rejected": ""} for n in range(40)]
    )
    assert len(select_rows(replace(sft, data_path=(str(answers),)), []).train) == 38  # empty prompts stand alone


def test_sources_for_step_1_alone_are_not_cut(pairs, tmp_path):
    more = tiny.write_rows(tmp_path / "more.jsonl", [{"prompt": f"q{n}", "chosen": "a"} for n in range(40)])
    sft = three_configs(pairs, data_split="2,4,4")[0]
    with_more = select_rows(replace(sft, sft_only_data_path=(str(more),)), [])
    assert len(with_more.train) == len(select_rows(sft, []).train) + 38


def test_weights_set_the_sources_proportions(flags, tmp_path):
    files = [
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"{name}{n}"} for n in range(count)])
        for name, count in (("a", 90), ("b", 10))
    ]
    settings = {"data_path": files, "eval_data_path": files[1], "data_weights": [2, 3]}
    with tiny.ppo(**flags["rlhf"] | settings) as (_, questions):
        taken = Counter(question.example.prompt for question in questions)
    assert sorted((prompt[0], times) for prompt, times in taken.items()) == [("a", 1)] * 40 + [("b", 6)] * 10


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 99))
def test_each_pass_takes_each_row_once(rows, size, seed):
    taken = list(batches(rows, size, seed, 2 * rows))
    flat = [row for batch in taken for row in batch]
    assert sorted(flat[:rows]) == sorted(flat[rows:]) == list(range(rows))
    assert all(len(batch) == size for batch in taken[:-1])
