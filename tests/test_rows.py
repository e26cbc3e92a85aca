"""Reading rows, and sharing them out among the steps."""

import gzip
import json
from dataclasses import replace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from tercet.config.errors import UsageError
from tercet.config.rlhf import RlhfConfig
from tercet.config.supervised import RewardConfig, SftConfig
from tercet.data.layouts import MAX_CHARACTERS, Example, read_row, to_turns
from tercet.data.order import batches
from tercet.data.sources import read_source
from tercet.data.splits import select_rows

ROWS = [{"prompt": "Où?\u2028", "chosen": "007", "rejected": "2024-01-02"}, {"prompt": "", "chosen": "null"}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
SYSTEM = {"role": "system", "content": "S"}
USER, GOOD, BAD = ({"role": r, "content": c} for r, c in [("user", "Q"), ("assistant", "good"), ("assistant", "bad")])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("lines [1].json", LINES.encode()),
        ("array.json", json.dumps(ROWS, indent=2).encode()),
        ("windows.jsonl", ("\n\n" + LINES + "\n \n{}\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("joined.jsonl", LINES.replace("\n", "\n\ufeff").encode("utf-8-sig")),
        ("names.jsonl", LINES.replace('"prompt"', '"Prompt "').encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_reads_the_same_however_it_was_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read_source(str(tmp_path / name)).train == [Example(*ROWS[0].values()), Example("", "null")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3, column 12, is not valid JSON"),
        (b'{"prompt": "a"}\n{"prompt": 7}', "row 2, `prompt`, holds 7"),
        (b'["a"]', "row 1 is not an object"),
        (b'{"messages": [{"role": "tool", "content": ""}]}', "row 1, `messages`, has a message with the role 'tool'"),
        (b'{"messages": [{"from": "human"}]}', "without `role` and `content`"),
        (b'{"prompt": "\\ud83d"}', "half of a character"),
        (b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2, is not UTF-8"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "tool calls"),
        (b'{"messages": [{"role": "assistant", "content": "", "weight": 0}]}', "a weight of 0"),
        (b"\n", "has no rows"),
        (b'{"prompt": "%s"}' % (b"a" * (MAX_CHARACTERS + 1)), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_row(content, message, tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=f"bad.jsonl.*{message}"):
        read_source(str(tmp_path / "bad.jsonl"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [USER], "chosen": "good", "rejected": "bad"},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
    ],
)
def test_layouts_of_one_pair(row):
    assert read_row(row, "") == Example([USER], "good", "bad")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, USER], "chosen": [USER, GOOD]},
        {"prompt": "Q", "chosen": [SYSTEM, GOOD]},
        {"prompt": "", "messages": [SYSTEM, USER], "chosen": "good"},
        {"messages": [SYSTEM, USER, GOOD], "chosen": "", "rejected": ""},
        {"system": "S", "question": "Q", "chosen": "good"},
        {"system": "S", "Question": "Q", "answer": "good"},
        {"messages": [SYSTEM, USER, GOOD, USER]},
    ],
)
def test_no_part_of_a_prompt_is_lost(row):
    assert read_row(row, "").up_to_last_answer() == Example([SYSTEM, USER], "good")


def test_layouts_without_a_pair():
    assert read_row({"question": "2+2", "answer": 4}, "") == Example("2+2", "4")
    assert read_row({"messages": [USER, GOOD]}, "") == Example([USER], "good")
    assert read_row({"messages": [USER]}, "") == read_row({"prompt": [USER]}, "") == Example([USER])
    assert read_row({"chosen": [USER, GOOD], "rejected": [USER, BAD, USER, BAD]}, "") == Example([USER], "good")


@pytest.mark.parametrize(
    ("prompt", "turns"),
    [
        ("\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", "user:a assistant:b user:c"),
        ("Human: a Assistant:", "user:a"),
        ("Rules\nHuman: a\nAssistant: ", "system:Rules user:a"),
        ("Who_wrote Human:_All_Too_Human?", "user:Who_wrote Human:_All_Too_Human?"),
        ("", "user:"),
        ("Human: our_Virtual Assistant:_ad\n\nAssistant:", "user:our_Virtual Assistant:_ad"),
    ],
)
def test_plain_prompts_become_turns(prompt, turns):
    assert " ".join(f"{turn['role']}:{turn['content']}" for turn in to_turns(prompt)) == turns


def test_a_data_set_is_loaded_by_name_with_its_test_split(tmp_path):
    for split, count in (("train", 5), ("test", 2)):
        tiny.write_rows(tmp_path / f"{split}.jsonl", [{"messages": [USER, GOOD]}] * count)
    selection = select_rows(SftConfig(model_name_or_path="m", data_path=(str(tmp_path),)), [])
    assert (selection.train, len(selection.held_out)) == ([Example([USER], "good")] * 5, 2)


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
    assert selections[0].held_out == selections[1].held_out == selections[2].held_out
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


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 99))
def test_each_pass_takes_each_row_once(rows, size, seed):
    taken = list(batches(rows, size, seed, 2 * rows))
    flat = [row for batch in taken for row in batch]
    assert sorted(flat[:rows]) == sorted(flat[rows:]) == list(range(rows))
    assert all(len(batch) == size for batch in taken[:-1])
