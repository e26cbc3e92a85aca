"""Reward models from elsewhere, reward functions, the built-in checkers, and how the parts add up."""

import pytest
import tiny
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tercet.data.layouts import Example
from tercet.stages.rlhf import checkers

EXAMPLES = [
    Example("How was it?", "Lovely, thanks."),
    Example("Human: Hi\nAssistant: Hello\nHuman: And the zoo?\nAssistant:", ""),
    Example("Why?", "Because " * 4),
]
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eos>{% endfor %}"


def function(name):
    return f"{tiny.REWARDS}:{name}"


def save_classifier(folder, kind, template=None, **settings):
    """With a vocabulary of its own."""
    tokenizer = tiny.make_tokenizer().train_new_from_iterator(["other words"], 270, new_special_tokens=["<pad>"])
    tokenizer.chat_template = template
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(settings["pad_token_id"])
    if kind == "bert":
        tokenizer.eos_token = None
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<eos> $A", pair="<eos> $A <eos> $B", special_tokens=[("<eos>", 0)]
        )
    settings = tiny.GROUPED | {"vocab_size": len(tokenizer), "initializer_range": 0.2} | settings
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


@pytest.mark.parametrize("pad", [0, 1], ids=["pads with its end token", "has a pad token"])
def test_a_decoder_from_elsewhere_scores_as_its_model_card_would(pad, flags, tmp_path):
    model, tokenizer = save_classifier(tmp_path / "rm", "qwen3", TEMPLATE, num_labels=1, pad_token_id=pad)
    settings = flags["rlhf"] | {"reward_model_name_or_path": tmp_path / "rm", "prompt_format": "raw"}
    with tiny.ppo(**settings) as (roles, _):
        scores = roles.rewards.model.score(EXAMPLES)
    for example, score in zip(EXAMPLES, scores, strict=True):
        turns = [*example.turns, {"role": "assistant", "content": example.chosen}]
        torch.testing.assert_close(
            score, model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits[0, 0]
        )


def test_an_encoder_scores_a_text_pair_by_the_chosen_label(flags, tmp_path, capsys):
    labels = {"id2label": {0: "BAD", 1: "GOOD"}, "pad_token_id": 1, "max_position_embeddings": 32}
    model, tokenizer = save_classifier(tmp_path / "rm", "bert", **labels)
    settings = flags["rlhf"] | {"reward_model_name_or_path": tmp_path / "rm", "max_tokens_per_micro_batch": 64}
    with pytest.raises(SystemExit, match="2"):
        tiny.run("rlhf", **settings)
    assert "BAD, GOOD. Choose one with --reward_label" in capsys.readouterr().err
    with tiny.ppo(**settings, reward_label="GOOD") as (roles, _):
        scores = roles.rewards.model.score(EXAMPLES)
        assert roles.rewards.model.cut_inputs == 1
    for example, question, score in zip(EXAMPLES, ["How was it?", "And the zoo?", "Why?"], scores, strict=True):
        inputs = tokenizer([question], [example.chosen], truncation=True, max_length=32, return_tensors="pt")
        torch.testing.assert_close(score, model(**inputs).logits[0, 1])
    assert tiny.run("rlhf", **settings, reward_label="GOOD")[-1]["reward/cut_inputs"] > 0


def test_a_reward_models_scale_and_offset_do_not_change_the_update(flags, tmp_path):
    model, _ = save_classifier(tmp_path / "rm", "bert", num_labels=1, pad_token_id=1)
    settings = flags["rlhf"] | {"reward_model_name_or_path": tmp_path / "rm"}
    plain = tiny.run("rlhf", **settings)[2]
    model.classifier.weight.data *= 30
    model.classifier.bias.data += 100
    model.save_pretrained(tmp_path / "rm")
    moved = tiny.run("rlhf", **settings | {"output_dir": tmp_path / "moved"})[2]
    assert moved["reward/mean"] == pytest.approx(30 * plain["reward/mean"] + 100, rel=1e-4)
    for name in ("actor/grad_norm", "critic/loss", "critic/grad_norm"):
        assert moved[name] == pytest.approx(plain[name], rel=1e-3)


def test_the_parts_are_standardised_weighted_clipped_and_then_penalised(flags):
    settings = {"reward_fn": [function("warm"), function("length")], "reward_weights": [2, 3, -0.5], "reward_clip": 2.5}
    with tiny.ppo(**flags["rlhf"], **settings, length_penalty=1.2) as (roles, questions):
        rollout, model = roles.actor.answer(questions[:32], [0]), roles.rewards.model
        scores, learned = roles.rewards.score(rollout), model.score(rollout.examples)
    warm, length = (part.score(rollout.examples) for part in roles.rewards.functions)
    total = 2 * (learned - model.mean) / model.std + 3 * warm - 0.5 * length
    assert total.abs().min() < 2.5 < total.abs().max()
    torch.testing.assert_close(scores.shaped, total.clamp(-2.5, 2.5) - 1.2 * rollout.mask.sum(1) / 24)
    torch.testing.assert_close(scores.raw, 2 * learned + 3 * warm - 0.5 * length)
    parts = {"reward/part_model": learned.mean(), "reward/part_warm": warm.mean(), "reward/part_length": length.mean()}
    assert scores.metrics == parts


@pytest.fixture
def with_rows(flags, tmp_path):
    rows = [{"prompt": f"How was number {n}?", "worth": 0 if n == 3 else 2} for n in range(1, 5)]
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"prompt": "Hi", "worth": 8}])
    data = {"data_path": tiny.write_rows(tmp_path / "rows.jsonl", rows), "eval_data_path": held_out}
    return flags["rlhf"] | data | {"reward_model_name_or_path": None}


def test_a_function_gets_the_rows_and_its_scores_stay_as_given(with_rows):
    groups = {"num_samples_per_prompt": 4, "advantage": "grpo"}
    last = tiny.run("rlhf", **with_rows, **groups, reward_fn=function("from_row"), eval_reward_fn=function("divides"))[
        -1
    ]
    assert (last["reward/mean"], last["reward/shaped"], last["eval/reward"], last["eval/judge"]) == (1.5, 1.5, 8, 0.125)
    assert (last["reward/equal_groups_share"], last["actor/grad_norm"]) == (1, 0)
    assert "kl/sequence" not in last


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("divides", ["rows.jsonl, row 3", "ZeroDivisionError"]),
        ("not_a_number", ["returned nan", "rows.jsonl, row 3"]),
        ("by_index", ["a dict, not a list"]),
        ("too_few", ["returned 0 scores", "held_out.jsonl, row 1"]),
    ],
)
def test_a_faulty_function_stops_the_run_naming_itself_and_the_row(name, words, with_rows, capsys):
    with pytest.raises(SystemExit, match="2"):
        tiny.run("rlhf", **with_rows, reward_fn=function(name))
    message = capsys.readouterr().err
    assert all(word in message for word in [function(name), *words]), message


def test_a_fault_on_the_second_rank_stops_both_with_one_message(with_rows, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"prompt": "a", "worth": 1}, {"prompt": "b", "worth": 0}])
    result = tiny.launch(
        "deepspeed x2", "rlhf", **with_rows | {"eval_data_path": held_out}, reward_fn=function("divides")
    )
    assert (result.returncode, result.stderr.count("held_out.jsonl, row 2")) == (2, 1)
    assert "Traceback" not in result.stderr


def test_the_numeric_checker_trains_on_questions_and_answers(with_rows, tmp_path):
    rows = [{"question": f"What is {n} + 1?", "answer": f"It is {n}+1.\n#### {n + 1}"} for n in range(30)]
    data = {"data_path": tiny.write_rows(tmp_path / "sums.jsonl", rows), "eval_data_path": None}
    assert tiny.run("rlhf", **with_rows | data, reward_fn="numeric")[-1]["reward/mean"] == 0


FORMS = [
    "{}",
    "So 3 + 4 gives ${}.",
    "#### {}\nCheck: 7 - 7 = 0",
    r"\boxed{{\${}}}, in 2 steps",
    "<think>9</think>**{}**",
]


@given(st.integers(-(10**9), 10**9), st.sampled_from(FORMS), st.sampled_from(["{}", "{:,}", "{:,}.00"]))
def test_the_numeric_checker_accepts_the_number_and_no_other(number, form, spelling):
    answers = [form.format(spelling.format(n)) for n in (number, number + 1, -number - 1, 10 * number + 3)]
    rows = [{"answer": f"First 2 * 3 = <<2*3=6>>6.\n#### {number:,}"}] * 4
    assert checkers.numeric([""] * 4, answers, rows) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("answer", "row", "score"),
    [
        ("pages 10-12", {"ground_truth": 12}, 1),
        ("a loss of -$5", {"ground_truth": "-5"}, 1),
        (r"\boxed{\frac{1}{2}}", {"reward_model": {"ground_truth": 0.5}}, 1),
        (r"\boxed{1{,}000 \text{ cars}}", {"Answer ": 1e3}, 1),
        ("#### 1. Add them\nWe get 7", {"answer": 7}, 1),
        (r"\boxed{18 \text{ cm}^2}", {"answer": "18 dollars"}, 1),
        (r"\boxed{x = 1\,000}", {"solution": r"So 2 and $\boxed{1000}$."}, 1),
        ("答案是-5", {"answer": -5}, 1),
        (r"\boxed{\sqrt{2}}", {"answer": 2}, 0),
        (r"\boxed{1, 2, 5}", {"answer": 5}, 0),
        (r"\boxed{1\frac{1}{2}}", {"answer": 5.5}, 0),
        ("<think>maybe 5", {"answer": 5}, 0),
        ("1/0", {"answer": 1}, 0),
        ("no idea", {"answer": 0}, 0),
        pytest.param("9" * 5000, {"answer": 9}, 0, id="a number that Python would refuse"),
    ],
)
def test_the_numeric_checker_on_other_spellings(answer, row, score):
    assert checkers.numeric([""], [answer], [row]) == [score]


@pytest.mark.parametrize("truth", ["2^{10}", r"3\pi", "1e-3", "none"])
def test_a_ground_truth_that_is_no_number_is_refused_before_the_run(truth, with_rows, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "sums.jsonl", [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": truth}])
    with pytest.raises(SystemExit, match="2"):
        tiny.run("rlhf", **with_rows | {"data_path": rows, "eval_data_path": None}, reward_fn="numeric")
    assert "sums.jsonl, row 2" in capsys.readouterr().err
    assert not with_rows["output_dir"].exists()


def test_math_verify_checks_expressions():
    answers = [r"So it is $\boxed{\frac{1}{\sqrt{2}}}$.", r"$\boxed{\sqrt{2}}$"]
    assert checkers.math_verify(["", ""], answers, [{"answer": r"\frac{\sqrt{2}}{2}"}] * 2) == [1, 0]
