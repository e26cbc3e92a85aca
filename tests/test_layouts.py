"""Layouts: the same conversation, written in each, gives the same tokens."""

import json

import datasets
import pytest
import tiny

from tercet.data.cache import Cache
from tercet.data.encoded import encode_examples
from tercet.data.layouts import Example
from tercet.data.messages import to_turns
from tercet.data.named import ADAPTERS
from tercet.data.sources import read_source
from tercet.data.template import Template
from tercet.data.tokens import Encoder

SYSTEM = {"role": "system", "content": "S"}
USER, GOOD, BAD = ({"role": r, "content": c} for r, c in [("user", "Q"), ("assistant", "good"), ("assistant", "bad")])
BEFORE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}, USER]
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Q\n\nAssistant:"


def spoken(turns, user="human", assistant="gpt"):
    return [{"from": user if turn["role"] == "user" else assistant, "value": turn["content"]} for turn in turns]


def in_parts(turns):
    return [turn | {"content": [{"type": "text", "text": letter} for letter in turn["content"]]} for turn in turns]


PAIRS = [
    {"prompt": TRANSCRIPT, "chosen": " good", "rejected": " bad"},
    {"chosen": TRANSCRIPT + " good", "rejected": TRANSCRIPT + " bad"},
    {"prompt": TRANSCRIPT, "chosen": TRANSCRIPT + " good", "rejected": TRANSCRIPT + " bad"},
    {"conversation": [{"input": "Hi", "output": "Hello"}], "chosen": [*BEFORE, GOOD], "rejected": [*BEFORE, BAD]},
    {"prompt": BEFORE, "chosen": [GOOD], "rejected": [BAD]},
    {"prompt": BEFORE, "chosen": "good", "rejected": "bad"},
    {"chosen": [*BEFORE, GOOD], "rejected": [*BEFORE, BAD]},
    {"prompt": "Hi", "chosen": [*BEFORE, GOOD], "rejected": [*BEFORE, BAD], "messages": [*BEFORE, GOOD]},
    {"input": {"messages": BEFORE}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    {"conversations": spoken(BEFORE), "chosen": spoken([GOOD])[0], "rejected": spoken([BAD])[0]},
    {"instruction": "Q", "input": "", "history": [["Hi", "Hello"]], "output": ["good", "fair", "bad"]},
]
ANSWERS = [
    {"messages": [*BEFORE, GOOD], "answer": "a short ground truth"},
    {"messages": in_parts([*BEFORE, GOOD])},
    {"conversations": spoken([*BEFORE, GOOD])},
    {"conversations": spoken([*BEFORE, GOOD], "User", "chatgpt")},
    {"prompt": BEFORE, "completion": [GOOD], "label": True},
    {"query": "Q", "response": "good", "history": [["Hi", "Hello"]]},
]


def save(rows, path):
    """In the container that the suffix names, by the library that people use."""
    data = datasets.Dataset.from_list(rows)
    if path.suffix in (".csv", ".tsv"):
        as_text = [{key: x if isinstance(x, str) else json.dumps(x) for key, x in row.items()} for row in rows]
        datasets.Dataset.from_list(as_text).to_csv(path, sep="," if path.suffix == ".csv" else "\t")
    else:
        {".jsonl": data.to_json, ".parquet": data.to_parquet, "": data.save_to_disk}[path.suffix](path)
    return str(path)


@pytest.mark.parametrize("container", ["a.jsonl", "a.parquet", "saved", "a.csv", "a.tsv"])
def test_each_layout_in_each_container_gives_the_same_tokens_and_masks(container, tmp_path):
    template = Template(tiny.make_tokenizer(), "chat")
    for number, row in enumerate(PAIRS + ANSWERS):
        if container.endswith("sv") and isinstance(row.get("output"), list):
            continue  # in a table, a list of texts cannot be told from an answer that is one
        source = read_source(save([row], tmp_path / f"{number}{container}"))
        for encode in [Encoder.demonstration, Encoder.pair][: 1 + (row in PAIRS)]:
            (got,) = encode_examples(source.train, encode, template, 99, Cache()).rows
            expected = encode(Encoder(template, 99), Example(BEFORE, "good", "bad"))
            assert [[x.tolist() for x in s] for s in got] == [[x.tolist() for x in s] for s in expected], row


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, USER], "chosen": [USER, GOOD]},
        {"prompt": "Q", "chosen": [SYSTEM, GOOD]},
        {"prompt": "", "messages": [SYSTEM, USER], "chosen": "good"},
        {"messages": [SYSTEM, USER, GOOD], "chosen": "", "rejected": ""},
        {"system": "S", "question": "Q", "chosen": "good"},
        {"System prompt": "S", "Question": "Q", "answer": "good"},
        {"messages": [SYSTEM, USER, GOOD, USER]},
        {"messages": None, "system": "S", "prompt": "Q", "completion": "good", "input": float("nan")},
    ],
)
def test_no_part_of_a_prompt_is_lost(row):
    assert tiny.example(row).up_to_last_answer() == Example([SYSTEM, USER], "good")


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"question": "2+2", "answer": 4}, Example("2+2", "4")),
        ({"Q": "q", "A": "a", "label": "0"}, Example("q", "a")),
        ({"question": "q", "answer": {"aliases": ["a"]}}, Example("q")),
        ({"question": "q", "A": "one option", "B": "another"}, Example("q")),
        ({"prompt": [USER], "reward_model": {"ground_truth": "3"}}, Example([USER])),
        ({"prompt": "q", "completion": "poor", "label": False}, Example("q", None, "poor")),
        ({"instruction": "Do", "input": "this", "output": "a"}, Example([USER | {"content": "Do\n\nthis"}], "a")),
        ({"chosen": "fine", "rejected": "foul", "id": "7"}, Example("", "fine", "foul")),
        ({"Frage": "Wie bitte?", "chosen": "fine", "rejected": "foul"}, Example(None)),
        ({"chosen": [USER, GOOD], "rejected": [USER, BAD, USER, BAD]}, Example([USER], "good")),
        (
            {"chosen": "Assistant: a Assistant: b", "rejected": "Assistant: c"},
            Example("Assistant:", " a Assistant: b", " c"),
        ),
        ({"messages": [USER, GOOD | {"reasoning_content": "hm"}]}, Example([USER], "<think>\nhm\n</think>\n\ngood")),
        ({"text": "Once", "title": "T"}, Example("Once", is_text=True)),
        ({"prompt": ""}, Example("")),
        ({"messages": [USER, BAD], "kto_tag": "False"}, Example([USER], None, "bad")),
        ({"prompt": "Q", "completion": [BAD | {"weight": 0}]}, Example([USER])),
        (
            {"chosen": str([USER, GOOD]), "rejected": str([USER, BAD]).replace("}, {", "}\n {")},
            Example([USER], "good", "bad"),
        ),
        ({"prompt": "q", "chosen": '{"from": "Paris", "value": 1}'}, Example("q", '{"from": "Paris", "value": 1}')),
        ({"question": "Which?", "choices": ["a", 2], "answer": 1}, Example("Which?\n\na\n2", "1")),
        ({"instruction": "Q", "input": "", "output": "good", "prompt": "### Q ### good"}, Example([USER], "good")),
        ({"prompt": "q?", "chosen": [USER, GOOD]}, Example([USER], "good")),
        ({"问题": "为什么", "chosen": "fine", "rejected": "foul"}, Example(None)),
    ],
)
def test_what_a_row_is_read_as(row, example):
    assert tiny.example(row) == example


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


PASSAGES = {"query": "Q", "positive_passages": [{"text": "good"}], "negative_passages": [{"text": "bad"}]}
NAMED = {
    "Dahoas/rm-static": {"prompt": " Human: Q Assistant:", "response": "?", "chosen": " good", "rejected": " bad"},
    "Dahoas/synthetic-instruct-gptj-pairwise": {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    "yitingxie/rlhf-reward-datasets": {
        "prompt": " Human: Q ",
        "chosen": "Assistant: good",
        "rejected": "Assistant: bad",
    },
    "openai/webgpt_comparisons": {"question": {"full_text": "Q"}, "score_0": -1, "score_1": 1}
    | {"answer_0": "bad (1)", "answer_1": "good [1, 2]"},
    "stanfordnlp/SHP": {"history": "Q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0},
    "Cohere/miracl-zh-queries-22-12": PASSAGES,
    "Cohere/miracl-ja-queries-22-12": PASSAGES,
    "pvduy/sharegpt_alpaca_oa_vicuna_format": {"prompt": " USER: Q ASSISTANT:", "label": "good"},
    "wangrui6/Zhihu-KOL": {"INSTRUCTION": "Q", "RESPONSE": "good"},
    "Hello-SimpleAI/HC3-Chinese": {"question": "Q", "human_answers": ["good", "other"]},
    "mkqa-Chinese": {"queries": {"zh_cn": "Q"}, "answers": {"zh_cn": [{"text": "good"}]}},
    "mkqa-Japanese": {"queries": {"ja": "Q"}, "answers": {"ja": [{"text": "good"}]}},
    "lmqg/qg_jaquad": {"question": "Q", "sentence": "good", "answer": "other"},
    "lmqg/qag_jaquad": {"questions": ["Q", "other"], "paragraph": "good"},
}


def test_deepspeed_chats_names_give_its_text(tmp_path, monkeypatch):
    assert ADAPTERS.keys() - NAMED.keys() == {"local/jsonfile"}
    for name, row in NAMED.items():
        (example,) = read_source(save([row], tmp_path / name)).train
        assert example == Example(" Human: Q Assistant:", " good", " bad" if "bad" in str(row) else None), name
    for folder in ("data", "training/step1_sft"):
        (tmp_path / folder).mkdir(parents=True)
    for split in ("train", "eval"):
        row = {"prompt": "Human: Q Assistant:", "chosen": split, "rejected": None}
        (tmp_path / "data" / f"{split}.json").write_text(json.dumps([row]))
    monkeypatch.chdir(tmp_path / "training" / "step1_sft")
    source = read_source("local/jsonfile")
    assert [*source.train, *source.test] == [Example(" Human: Q Assistant:", answer) for answer in (" train", " eval")]
