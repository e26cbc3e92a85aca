"""Templates, masks and truncation."""

import functools

import pytest
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tercet.config.errors import UsageError
from tercet.data.layouts import Example
from tercet.data.template import Template
from tercet.data.tokens import Encoder

# Templates that do what the named families' do: add a start token, trim, rename roles, or rewrite past answers.
STYLES = {
    "llama3": "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}{{ '\\n\\n' + m.content | trim }}<end>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant{{ '\\n\\n' }}{% endif %}",
    "gemma": "{{ bos_token }}{% for m in messages %}<turn>{{ 'model' if m.role == 'assistant' else m.role }}"
    "{{ '\\n' + m.content | trim }}<end>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>model{{ '\\n' }}{% endif %}",
    "mistral": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
    "qwen3": "{% for m in messages %}<turn>{{ m.role + '\\n' }}{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif loop.last %}{{ '' if '</think>' in m.content else '<think></think>' }}{{ m.content }}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}<end>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}",
    "strict": "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}",
    "tools": "{{ bos_token }}{% for t in tools or [] %}[{{ t.function.description }}]{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}{% if m.tool_calls and m.tool_calls | length > 1 %}"
    "{{ raise_exception('One call at a time') }}{% endif %}{% for c in m.tool_calls %}"
    "CALL {{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}",
    "none": None,
}


@functools.cache
def template(style, prompt_format="chat"):
    if style == "smollm2":
        return Template(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), "chat")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": ["<turn>", "<end>"]})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = STYLES[style]
    return Template(tokenizer, prompt_format)


def dialogue(*texts):
    roles = ["system"] + ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def trained_text(encoder, example):
    (sequence,) = encoder.demonstration(example)
    return encoder.template.decode(sequence.ids[sequence.reads + 1].tolist())


@pytest.mark.parametrize(
    ("style", "trained"),
    [
        ("smollm2", "<think>hm</think>One.<|im_end|>Two.<|im_end|>"),
        ("llama3", "<think>hm</think>One.<end>Two.<end>"),
        ("gemma", "<think>hm</think>One.<end>Two.<end>"),
        ("mistral", "<think>hm</think>One.<eos> Two.<eos>"),
        ("qwen3", "One.<end><think></think>Two.<end>"),
        ("none", "<think>hm</think>One.<eos> Two.<eos>"),
    ],
)
def test_only_the_assistant_is_trained_on_the_unedited_template(style, trained):
    encoder = Encoder(template(style), 999)
    example = Example(dialogue("Be kind.", "Say One.", "<think>hm</think>One.", "Say Two."), "Two.", "No.")
    assert trained_text(encoder, example).strip() == trained

    tokenizer, ids = encoder.template.tokenizer, encoder.demonstration(example)[0].ids.tolist()
    whole = tokenizer.apply_chat_template([*example.prompt, {"role": "assistant", "content": "Two."}])["input_ids"]
    assert ids == whole[: len(ids)]
    assert tokenizer.decode(whole[len(ids) :]).strip() == ""
    assert ids[-1] in encoder.template.stop_tokens
    assert style == "smollm2" or ids.count(tokenizer.bos_token_id) == (style != "qwen3")
    assert encoder.pair(example)[0].ids.tolist() == encoder.scored(example)[0].ids.tolist() == whole


@pytest.mark.parametrize("style", [*STYLES, "smollm2", "raw"])
@given(st.text(" \nab.é", max_size=6), st.text(" \nab.é", max_size=6).filter(str.strip))
def test_step_3s_prompt_is_the_start_of_step_1s_tokens(style, prompt, answer):
    encoder = Encoder(template("none", "raw") if style == "raw" else template(style), 999)
    (sequence,), question = encoder.demonstration(Example(prompt, answer)), encoder.question(Example(prompt))
    assert sequence.ids[: len(question.tokens)].tolist() == question.tokens.tolist()
    assert sequence.reads.tolist() == list(range(len(question.tokens) - 1, len(sequence.ids) - 1))


def test_raw_rows_are_joined_as_written_with_one_start_token():
    encoder = Encoder(template("none", "raw"), 99)
    for prompt in ("It was", "<bos>It was"):
        (sequence,) = encoder.demonstration(Example(prompt, " great"))
        assert encoder.template.decode(sequence.ids.tolist()) == "<bos>It was great<eos>"


def test_a_transcript_and_its_messages_give_the_same_tokens():
    encoder = Encoder(template("smollm2"), 999)
    plain = encoder.demonstration(Example("\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", " d"))[0]
    turns = encoder.demonstration(Example(dialogue("", "a", "b", "c")[1:], "d"))[0]
    assert (plain.ids.tolist(), plain.reads.tolist()) == (turns.ids.tolist(), turns.reads.tolist())


@pytest.mark.parametrize("kept", [1, 2, 3, 4])
def test_truncation_drops_the_oldest_turns_and_keeps_the_system_turn(kept):
    texts = ["q1", "a1", "q2", "a2", "q3", "a3", "q4"]
    whole, short = (Example(dialogue("rules", *turns), "yes", "no no") for turns in (texts, texts[8 - 2 * kept :]))
    for method, length in [
        (Encoder.demonstration, lambda row: len(row[0].ids)),
        (Encoder.pair, lambda row: len(row[1].ids)),
        (Encoder.question, lambda question: len(question.tokens)),
    ]:
        expected = method(Encoder(template("smollm2"), 999), short)
        encoder = Encoder(template("smollm2"), length(expected))
        got = method(encoder, whole)
        assert repr(getattr(got, "tokens", got)) == repr(getattr(expected, "tokens", expected))
        assert encoder.counts.total() == (kept < 4)


def test_a_raw_transcript_loses_whole_turns_too():
    last = "<bos>\n\nHuman: three\n\nAssistant:"
    encoder = Encoder(template("none", "raw"), len(template("none", "raw").encode(last)) + 2)
    question = encoder.question(Example("\n\nHuman: one\n\nAssistant: two\n\nHuman: three\n\nAssistant:"))
    assert encoder.template.decode(question.tokens.tolist()) == last


def test_a_cut_answer_has_no_end_token_in_step_1_and_keeps_it_in_step_2():
    encoder, example = Encoder(template("smollm2"), 24), Example(dialogue("s", "q"), "yes " * 40, "no")
    assert len(encoder.demonstration(example)[0].ids) == 24
    assert set(trained_text(encoder, example).split()) == {"yes"}
    chosen, _ = encoder.pair(example)
    assert (len(chosen.ids), chosen.reads.tolist()) == (24, [23])
    assert encoder.template.decode(chosen.ids.tolist()).endswith(" yes<|im_end|>\n")


def test_rows_that_a_step_cannot_use_are_dropped_and_counted():
    encoder, prompt = Encoder(template("smollm2"), 24), dialogue("s", "q")
    examples = [
        Example(prompt, "yes " * 40 + "a", "yes " * 40 + "b"),
        Example(prompt, "same", "same"),
        Example(dialogue("s", "why " * 40), "a", "b"),
        Example(prompt, "a"),
        Example(None, "a", "b"),
        Example(prompt, "a", "b"),
    ]
    assert len(encoder.encode_all(Encoder.pair, examples)) == 1
    reasons = (
        "identical after truncation",
        "identical answers",
        "no user turn",
        "last question too long",
        "not two answers to one prompt",
    )
    assert +encoder.counts == {f"dropped ({reason})": 1 for reason in reasons}


def test_an_answer_continues_what_a_plain_prompt_has_begun():
    encoder = Encoder(template("smollm2"), 99)
    assert trained_text(encoder, Example("Human: hi\nAssistant: hello", " there")) == "hello there<|im_end|>"


def test_step_3_drops_a_trailing_assistant_turn():
    encoder = Encoder(template("smollm2"), 99)
    started, bare = (encoder.question(Example(f"Human: q Assistant:{end}")) for end in (" Well", ""))
    assert started.tokens.tolist() == bare.tokens.tolist()


def test_a_template_that_refuses_a_row_names_it():
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('No system role') }}"
    with pytest.raises(UsageError, match=r"f, row 3.*No system role"):
        Encoder(Template(tokenizer, "chat"), 99).encode_all(Encoder.question, [Example("q", place="f, row 3")])


def whole_text(encoder, example):
    return encoder.template.decode(encoder.demonstration(example)[0].ids.tolist())


def test_a_template_without_a_system_role_or_repeated_speakers_loses_no_text():
    roles = "system", "user", "user", "assistant"
    row = {"messages": [{"role": role, "content": text} for role, text in zip(roles, "SABC", strict=True)]}
    encoder = Encoder(template("strict"), 99)
    assert whole_text(encoder, tiny.example(row)) == "<bos><turn>user:S\n\nA\n\nB<end><turn>assistant:C<end>"
    assert trained_text(encoder, tiny.example(row)) == "C<end>"


def test_a_conversation_may_open_with_the_assistant_under_a_strict_template():
    roles = "assistant", "user", "assistant"
    row = {"messages": [{"role": role, "content": text} for role, text in zip(roles, "ABC", strict=True)]}
    assert trained_text(Encoder(template("strict"), 99), tiny.example(row)) == "A<end>C<end>"


def test_what_a_template_opens_or_drops_is_neither_doubled_nor_lost():
    """As DeepSeek-R1's opens a think tag, and as Mistral's shows the system turn only before a new answer."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' or add_generation_prompt or messages[-1].role == 'user' %}"
        "{{ m.content.split('</think>')[-1] + (eos_token if m.role == 'assistant' else '|') }}{% endfor %}"
        "{{ '<think>' if add_generation_prompt }}"
    )
    encoder, example = Encoder(Template(tokenizer, "chat"), 99), Example(dialogue("S", "Q"), "<think>t</think>a", "b")
    assert whole_text(encoder, example) == "S\n\nQ|<think>t</think>a<eos>"
    assert tokenizer.decode(encoder.pair(example)[1].ids.tolist()) == "S\n\nQ|b<eos>"


def tool_use(calls):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": None, "tool_calls": [call] * calls}]
    turns += [{"role": "tool", "content": "RESULT"}, {"role": "assistant", "content": "Two."}]
    return tiny.example({"messages": turns, "tools": '[{"name": "add", "description": "ADDS"}]'})


@pytest.mark.parametrize(
    ("style", "calls", "trained"),
    [
        ("tools", 1, "CALL add(1)<end>Two.<end>"),
        ("tools", 2, "JSON\nJSON<end>Two.<end>"),
        ("strict", 1, "JSON<end>Two.<end>"),
        ("smollm2", 1, "JSON<|im_end|>Two.<|im_end|>"),
    ],
)
def test_tool_calls_are_the_templates_own_or_else_json_text(style, calls, trained):
    encoder, example = Encoder(template(style), 999), tool_use(calls)
    assert trained_text(encoder, example) == trained.replace("JSON", '{"name": "add", "arguments": {"x": 1}}')
    assert all(word in whole_text(encoder, example) for word in ("ADDS", "RESULT"))


def test_a_turn_of_weight_0_is_shown_and_not_learnt():
    turns = dialogue("s", "q1", "poor", "q2", "good", "q3", "poor")
    example = tiny.example({"messages": [t | {"weight": 0} if t["content"] == "poor" else t for t in turns]})
    encoder = Encoder(template("llama3"), 999)
    assert (trained_text(encoder, example), whole_text(encoder, example).count("poor")) == ("good<end>", 1)


@pytest.mark.parametrize("text", ["Once upon", "<bos>Once upon<eos>"])
def test_plain_text_is_learnt_whole_and_outside_the_template(text):
    assert trained_text(Encoder(template("llama3"), 99), tiny.example({"text": text})) == "Once upon<eos>"
