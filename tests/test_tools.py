"""chat, score and compare."""

import io
import json
import runpy
import shutil
import sys

import pytest
import test_deepspeed_chat as theirs
import tiny
import torch
import transformers

from tercet import cli
from tercet.data.sources import read_source
from tercet.rollout.engine import Generator
from tercet.rollout.sampling import Answers
from tercet.tools import reviews
from tercet.tools.comparison import Answer, show, summary

HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b1m\r[bold]<script>"


@pytest.fixture
def tool(capsys, monkeypatch):
    """Runs a command, and returns what it printed."""

    def run(command, stdin="", **settings):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode(errors="surrogateescape"))))
        capsys.readouterr()
        cli.main([command, *tiny.as_flags(settings)])
        return capsys.readouterr()

    return run


@pytest.fixture
def refusal(tool, capsys):
    def run(command, **settings):
        with pytest.raises(SystemExit) as stop:
            tool(command, **settings)
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def seen(monkeypatch):
    """The prompts that the models are given, as text."""
    prompts, generate, tokenizer = [], Generator.generate, tiny.make_tokenizer()

    def recording(self, given, *others):
        prompts.extend(tokenizer.decode(tokens) for tokens in given)
        return generate(self, given, *others)

    monkeypatch.setattr(Generator, "generate", recording)
    return prompts


@pytest.fixture(scope="module")
def rlhf(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rlhf")
    models = {"actor_model_name_or_path": world.sft, "reward_model_name_or_path": world.reward}
    settings = {"max_steps": 3, "max_answer_seq_len": 24, "actor_learning_rate": 3e-3}
    tiny.run("rlhf", **models, **settings, data_path=world.prompts, output_dir=folder)
    return folder


def recorded(model, folder, **changes):
    """A copy of a model whose tercet.json says otherwise."""
    manifest = shutil.copytree(model, folder) / "tercet.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))
    return folder


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_chat_streams_what_transformers_generates(kind, tool, tmp_path, monkeypatch):
    model, tokenizer = tiny.save_model(tmp_path / kind, kind), tiny.make_tokenizer()
    pieces = []
    monkeypatch.setattr("tercet.tools.chat.printable", lambda text, _: pieces.append(text) or text)
    out = tool("chat", "How was the zoo?\n", model_name_or_path=model, top_k=1, max_answer_seq_len=12).out
    prompt = tokenizer("\n\nHuman: How was the zoo?\n\nAssistant:", return_tensors="pt").input_ids
    expected = transformers.AutoModelForCausalLM.from_pretrained(model).generate(prompt, max_new_tokens=12)
    assert out == tokenizer.decode(expected[0, prompt.shape[1] :], skip_special_tokens=True).removeprefix(" ") + "\n"
    assert len(pieces) > 3


def test_chat_keeps_the_system_turn_and_the_newest_turns(world, tool, seen, tmp_path):
    model = recorded(world.sft, tmp_path / "model", system_prompt="Be kind.")
    turns = [f"How was the {thing}?" for thing in reviews.THINGS[:6]]
    lines = "\n".join([*turns, "", "/clear", "Caf\udce9?", "/quit", "Unheard"])
    result = tool("chat", lines, model_name_or_path=model, max_prompt_seq_len=64, top_k=1)
    answers = result.out.splitlines()
    assert len(answers) == len(seen) == 7
    assert (
        seen[1] == f"Be kind.\n\nHuman: {turns[0]}\n\nAssistant: {answers[0]}<eos>\n\nHuman: {turns[1]}\n\nAssistant:"
    )
    assert seen[5].startswith("Be kind.\n\nHuman: ") and turns[4] in seen[5] and turns[0] not in seen[5]
    assert "oldest turns" in result.err
    assert seen[6] == "Be kind.\n\nHuman: Caf\ufffd?\n\nAssistant:"


def test_chat_joins_a_raw_models_turns_as_written(world, tool, seen, tmp_path):
    settings = {"model_name_or_path": recorded(world.sft, tmp_path / "m", prompt_format="raw"), "top_k": 1}
    first = tool("chat", "A\nB\n", **settings, max_answer_seq_len=3).out.splitlines()[0]
    assert seen[1] == f"\n\nHuman: A\n\nAssistant:{first}\n\nHuman: B\n\nAssistant:"
    tool("chat", "A\nB\n", **settings, raw_turn="Q {}", max_prompt_seq_len=4, max_answer_seq_len=3)
    assert seen[2:] == ["Q A", "Q B"]


def test_chat_prints_escapes_as_text_and_characters_whole(world, tool, monkeypatch):
    tokens = [*tiny.make_tokenizer().encode(f"{HOSTILE}\n\tcafé 日本"), tiny.EOS]

    def scripted(self, prompts, sampling, seed, budget, watch):
        for end in range(1, len(tokens) + 1):
            watch(tokens[:end])
        return Answers(torch.tensor([tokens]), torch.tensor([len(tokens)]), None)

    monkeypatch.setattr(Generator, "generate", scripted)
    out = tool("chat", "Hello\n", model_name_or_path=world.sft).out
    assert out == r"\x1b[2J\x1b]0;title\x07\x9b1m\r[bold]<script>" + "\n\tcafé 日本\n"


def test_chat_refuses_what_it_cannot_answer(world, refusal):
    assert "--max_prompt_seq_len" in refusal("chat", stdin="zq" * 200, model_name_or_path=world.sft)
    assert "not a causal language model" in refusal("chat", model_name_or_path=world.reward)
    assert "--temperature" in refusal("chat", model_name_or_path=world.sft, temperature=0)


def test_score_gives_step_2s_figures_on_the_held_out_rows(world, tool):
    result = tool("score", model_name_or_path=world.reward, data_path=world.pairs, held_out=True)
    margins = [row["chosen"] - row["rejected"] for row in map(json.loads, result.out.splitlines())]
    logged = tiny.read_rows(world.reward / "metrics.jsonl")[-1]
    assert sum(margins) / len(margins) == pytest.approx(logged["eval/margin"], abs=1e-4)
    low, high = logged["eval/accuracy_low"], logged["eval/accuracy_high"]
    assert f"accuracy  {logged['eval/accuracy']:.1%} ({low:.1%} to {high:.1%})" in result.err


def test_score_gives_step_3s_scores_and_keeps_every_row(world, rlhf, tool, tmp_path):
    samples = tiny.read_rows(rlhf / "samples.jsonl")
    rows = [{"prompt": "No answer"}, *({"prompt": row["prompt"], "chosen": row["answer"]} for row in samples)]
    result = tool("score", model_name_or_path=world.reward, data_path=tiny.write_rows(tmp_path / "a.jsonl", rows))
    first, *others = map(json.loads, result.out.splitlines())
    assert first == {"row": f"{tmp_path / 'a.jsonl'}, row 1", "chosen": None, "rejected": None}
    assert [row["chosen"] for row in others] == pytest.approx([row["score"] for row in samples], abs=1e-4)
    assert "accuracy" not in result.err


@pytest.mark.parametrize("kind", ["bloom", "bert"])
def test_score_takes_models_that_are_not_packed(kind, tool, tmp_path):
    settings = tiny.BLOOM if kind == "bloom" else tiny.WIDTHS | {"intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        kind, **settings, vocab_size=tiny.VOCABULARY, num_labels=1, pad_token_id=1
    )
    config.initializer_range = 0.2
    model, tokenizer = transformers.AutoModelForSequenceClassification.from_config(config).eval(), tiny.make_tokenizer()
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "How was it?", "chosen": " It was great"}])
    texts = ["How was it? It was great<eos>"] if kind == "bloom" else ["How was it?", " It was great"]
    expected = model(**tokenizer(*texts, return_tensors="pt")).logits.item()
    out = tool("score", model_name_or_path=tmp_path, data_path=data).out
    assert json.loads(out)["chosen"] == pytest.approx(expected, abs=1e-4)


def test_the_tools_take_deepspeed_chats_folders(tool, seen, tmp_path):
    theirs.save_tokenizer(tmp_path / "tokenizer", chat_template=theirs.OTHER_TEMPLATE)
    theirs.save_as_theirs(tmp_path / "actor", "opt")
    score_of = theirs.save_as_theirs(tmp_path / "reward", "opt", "rwtransformer")
    data, borrowed = theirs.write_pairs(tmp_path / "pairs.jsonl", 1), {"tokenizer_name_or_path": tmp_path / "tokenizer"}
    (row,), out = (
        tiny.read_rows(data),
        tool("score", model_name_or_path=tmp_path / "reward", data_path=data, **borrowed).out,
    )
    tokens = tiny.make_tokenizer().encode(row["prompt"] + row["chosen"] + theirs.MARKER)
    assert json.loads(out)["chosen"] == pytest.approx(score_of(tokens), abs=1e-4)
    tool("chat", "Hi\n", model_name_or_path=tmp_path / "actor", max_answer_seq_len=2, **borrowed)
    assert seen == ["\n\nHuman: Hi\n\nAssistant:"]


def test_score_refuses_what_it_cannot_score(world, refusal):
    assert "no reward model" in refusal("score", model_name_or_path=world.sft, data_path=world.pairs)
    assert "no answer" in refusal("score", model_name_or_path=world.reward, data_path=world.prompts)


def test_a_closed_pipe_ends_a_command_quietly(world):
    """The warning is that the model was trained on these rows."""
    flags = tiny.as_flags({"model_name_or_path": world.reward, "data_path": [world.pairs] * 8})
    process = tiny.spawn([sys.executable, tiny.ROOT / "utils" / "rw_eval.py", *flags])
    assert "chosen" in json.loads(process.stdout.readline())
    process.stdout.close()
    assert [line.split()[0] for line in process.stderr] == ["warning", "format"] and process.wait() == 141


def test_compare_finds_what_step_3_logged(world, rlhf, tool, tmp_path):
    settings = {"model_name_or_path": [world.sft, rlhf / "actor", world.sft], "data_path": world.prompts}
    settings |= {"reward_model_name_or_path": world.reward, "max_answer_seq_len": 24, "output_dir": tmp_path}
    first = tool("compare", **settings).out
    before, after, itself = json.loads((tmp_path / "comparison.json").read_text())["models"]
    start, *_, end = tiny.read_rows(rlhf / "metrics.jsonl")
    scores = [model["judges"][str(world.reward)]["score"] for model in (before, after)]
    assert scores == pytest.approx([start["eval/reward"], end["eval/reward"]], abs=1e-4)
    assert after["kl"] == pytest.approx(end["eval/kl"], abs=1e-3) and after["kl"] > 0.05
    assert (itself["kl"], itself["judges"][str(world.reward)]["win_rate"]["share"]) == (0, 0.5)
    again = tool("compare", **settings).out
    assert "already holds" in again and first.endswith(again.partition("\n")[2])
    assert "already holds" not in tool("compare", **settings, seed=1).out


def test_compare_asks_each_held_out_prompt_once_and_no_other(world, tool, seen, tmp_path):
    settings = {
        "model_name_or_path": [world.sft, tiny.save_model(tmp_path / "bloom", "bloom")],
        "max_answer_seq_len": 4,
    }
    out = tool("compare", **settings, data_path=world.pairs, reward_fn=f"{tiny.REWARDS}:length").out
    assert "HybridEngineRollout" in out and "KL to the baseline" in out
    scored = tool("score", model_name_or_path=world.reward, data_path=world.pairs, held_out=True).out
    places = {json.loads(line)["row"] for line in scored.splitlines()}
    sides = [
        {row.last_question for row in read_source(str(world.pairs)).train if (row.place in places) == held}
        for held in (True, False)
    ]
    asked = [text.removeprefix("\n\nHuman: ").removesuffix("\n\nAssistant:") for text in seen]
    assert sorted(asked) == sorted([*sides[0]] * 2) and not sides[1] & {*asked}
    assert len(places) > len(sides[0])


def test_compare_knows_when_nothing_was_held_out(world, flags, tool, refusal):
    tiny.run("sft", **flags["sft"], eval_data_path=world.pairs)
    settings = {"model_name_or_path": [world.base, flags["sft"]["output_dir"]], "reward_fn": f"{tiny.REWARDS}:warm"}
    assert "in its sft step" in refusal("compare", **settings, data_path=world.demonstrations)
    out = tool("compare", **settings, eval_data_path=world.demonstrations, max_prompts=2, max_answer_seq_len=2).out
    assert "was trained on rows of" in out and "On 2 held-out prompts" in out


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_name_or_path": "a"}, "two or more"),
        ({"reward_fn": None}, "a judge"),
        ({"eval_data_path": "e"}, "one flag"),
    ],
)
def test_compare_checks_its_flags(changes, cause, refusal):
    settings = {"model_name_or_path": ["a", "b"], "data_path": "d", "reward_fn": "numeric"}
    assert cause in refusal("compare", **settings | changes)


def test_wins_by_length_alone_vanish_at_matched_length(capsys):
    def answers(*parts):
        return [Answer(text, 1, True, None, {"j": score}) for text, score, count in parts for _ in range(count)]

    theirs = answers(("a" * 100, 1, 100))
    ours = answers((HOSTILE * 9, 2, 71), ("b" * 90, 2, 9), ("b" * 90, 1, 2), ("b" * 110, 0, 18))
    result = summary(["old", "new"], [HOSTILE] * 100, [theirs, ours])
    figures = result["models"][1]["judges"]["j"]
    assert figures["win_rate"] == pytest.approx({"share": 0.81, "low": 0.7222, "high": 0.8749}, abs=1e-4)
    assert (figures["ties"], figures["matched_prompts"], figures["matched_win_rate"]["share"]) == (2, 29, 10 / 29)
    show(result, 1)
    out = capsys.readouterr().out
    assert "81.0% (72.2% to 87.5%): better" in out and "34.5% (19.9% to 52.7%): no clear difference" in out
    assert out.replace("\n", "").isprintable() and "[bold]<script>" in out


def test_the_flag_reference_is_current():
    script = runpy.run_path(tiny.ROOT / "scripts" / "flag_reference.py")
    assert script["PAGE"].read_text() == script["page"](), "Run: python scripts/flag_reference.py"
