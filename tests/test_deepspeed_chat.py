"""DeepSpeed-Chat's command lines, model folders and reward models."""

import json
import random
import re
import shlex
from dataclasses import fields, replace
from pathlib import Path

import pytest
import tiny
import tokenizers
import torch
import transformers
import yaml
from deepspeed.accelerator import get_accelerator

from tercet import cli
from tercet.config.deepspeed_chat import FLAGS, flag_types
from tercet.config.errors import UsageError
from tercet.config.parse import parse
from tercet.data.sources import read_source
from tercet.models.loading import open_checkpoint
from tercet.tools import reviews

MARKER = "<|endoftext|>"
OTHER_TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
COMMON = """--data_path {data} --data_split 2,4,4 --data_output_path {tmp}/cache --num_train_epochs 1 --seed 1234
--gradient_accumulation_steps 2 --lr_scheduler_type cosine --num_warmup_steps 1 --output_dir {tmp}/out --local_rank=0
--offload --dtype bf16 --only_optimize_lora --compute_fp32_loss --enable_tensorboard --tensorboard_path {tmp}/board
--add_eot_token --deepspeed --deepscale --deepscale_config {tmp}/ds.json --tokenizer_name_or_path {tokenizer}"""
SUPERVISED = """--model_name_or_path {actor} --per_device_train_batch_size 4 --per_device_eval_batch_size 4
--max_seq_len 100 --learning_rate 9.65e-6 --weight_decay 0. --gradient_checkpointing --dropout 0.0 --zero_stage 0
--lora_dim 4 --lora_module_name decoder.layers. --lora_learning_rate 5e-3"""
LINES = {
    "sft": SUPERVISED + " --sft_only_data_path {more} --eot_token '<|endoftext|>' --print_loss",
    "reward": SUPERVISED + " --num_padding_at_beginning 1 --eval_interval 2 --eval_iters 100",
    "rlhf": """--num_padding_at_beginning 1 --unsupervised_dataset_name {tmp}/text.txt --unsup_coef 27.8
--actor_model_name_or_path {actor} --critic_model_name_or_path {critic} --per_device_generation_batch_size 2
--per_device_training_batch_size 1 --generation_batches 2 --ppo_epochs 1 --max_prompt_seq_len 40 --max_answer_seq_len 8
--actor_learning_rate 9.65e-6 --critic_learning_rate 5e-6 --actor_weight_decay 0.1 --critic_weight_decay 0.1
--preprocessing_num_workers 1 --enable_hybrid_engine --unpin_actor_parameters --release_inference_cache
--inference_tp_size 2 --tp_gather_partition_size 4 --offload_reference_model --offload_reward_model
--actor_zero_stage 2 --critic_zero_stage 0 --actor_gradient_checkpointing --critic_gradient_checkpointing
--actor_dropout 0.0 --critic_dropout 0.0 --actor_lora_dim 4 --actor_lora_module_name decoder.layers.
--critic_lora_dim 4 --critic_lora_module_name layers. --actor_lora_learning_rate 5e-3 --critic_lora_learning_rate 5e-3
--enable_ema --enable_mixed_precision_lora --align_overflow --print_answers --print_answers_interval 2
--enable_test_mode --test_stop_step 2""",
}
REQUIRED = dict.fromkeys(("sft", "reward", "dpo"), "--model_name_or_path m")
REQUIRED["rlhf"] = "--actor_model_name_or_path a --critic_model_name_or_path c"


def parsed(step, line):
    return parse(cli.COMMANDS[step][0], shlex.split(f"--data_path d {REQUIRED[step]} {line}"), step)


def save_tokenizer(folder, end="<eos>", **settings):
    core = tokenizers.Tokenizer.from_str(tiny.make_tokenizer().backend_tokenizer.to_str().replace("<eos>", end))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_as_theirs(folder, kind, prefix=None, spare_rows=2):
    """A language model, or given a prefix a reward model. Returns the function that its weights make of tokens."""
    source = tiny.save_model(folder.with_name(f"{folder.name}_source"), kind)
    model = (transformers.AutoModel if prefix else transformers.AutoModelForCausalLM).from_pretrained(source)
    rows = len(tiny.make_tokenizer()) + spare_rows
    model.resize_token_embeddings(rows + -rows % 8 if spare_rows else rows, mean_resizing=False)
    model.config.end_token_id = model.config.pad_token_id = tiny.EOS
    weights, head = model.state_dict(), torch.randn(1, model.get_input_embeddings().embedding_dim)
    if prefix:
        weights = {f"{prefix}.{name}": tensor for name, tensor in weights.items()} | {"v_head.weight": head}
    folder.mkdir()
    torch.save(weights, folder / "pytorch_model.bin")
    model.config.to_json_file(folder / "config.json")
    (folder / "tokenizer.model").write_text(json.dumps(tiny.make_tokenizer().get_vocab()))
    return torch.no_grad()(lambda ids: float(model(torch.tensor([ids])).last_hidden_state[0, -1] @ head[0]))


def write_pairs(path, count, seed=0):
    rows = [
        {key: turns[0]["content"] for key, turns in row.items()}
        for row in reviews.pairs(count, reviews.THINGS, random.Random(seed))
    ]
    rows = [
        {
            "prompt": f"\n\nHuman: {row['prompt']}\n\nAssistant:",
            "chosen": f" {row['chosen']}",
            "rejected": f" {row['rejected']}",
        }
        for row in rows
    ]
    return tiny.write_rows(path, rows)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """An OPT, whose embeddings are narrower than its layers, after DeepSpeed-Chat's steps 1 and 2."""
    root = tmp_path_factory.mktemp("theirs")
    save_tokenizer(root / "tokenizer", chat_template=OTHER_TEMPLATE)
    save_as_theirs(root / "actor", "opt")
    save_as_theirs(root / "critic", "opt", "rwtransformer")
    paths = {name: root / name for name in ("tokenizer", "actor", "critic")}
    return paths | {"data": write_pairs(root / "pairs.jsonl", 60), "more": write_pairs(root / "more.jsonl", 8, 1)}


@pytest.fixture
def step3(theirs, tmp_path):
    paths = {"actor_model_name_or_path": theirs["actor"], "critic_model_name_or_path": theirs["critic"]}
    paths |= {"tokenizer_name_or_path": theirs["tokenizer"], "data_path": theirs["data"]}
    return paths | {"output_dir": tmp_path / "out", "max_answer_seq_len": 4, "max_steps": 1}


@pytest.mark.parametrize("step", LINES)
def test_a_command_line_with_every_flag_trains(step, theirs, tmp_path, capsys):
    (tmp_path / "ds.json").write_text(json.dumps({"gradient_clipping": 7}))
    (tmp_path / "text.txt").write_text("The film was lovely, and it made my day.\n" * 40)
    arguments = shlex.split(f"{COMMON} {LINES[step]}".format(**theirs, tmp=tmp_path))
    cli.main([step, *arguments])
    plan, out = capsys.readouterr().out, tmp_path / "out"

    inherited = {f"--{name}" for name in flag_types(cli.COMMANDS[step][0])} & set(arguments)
    answered = re.findall(r"--\w+", " ".join(re.findall(r"^(?:no effect|flag) +(--.*?):", plan, re.MULTILINE)))
    assert len(inherited) > 8
    assert {flag: answered.count(flag) for flag in inherited} == dict.fromkeys(inherited, 1)
    assert step == "sft" or answered.count("--num_padding_at_beginning") == 1
    assert "gradient_clipping in --deepspeed_config" in plan
    assert "raw: prompts and answers are joined as written" in plan  # although the tokenizer has a chat template

    steps = tiny.read_rows(out / "metrics.jsonl")[1:]
    settings = yaml.safe_load((out / "config.yaml").read_text())
    for prefix in ("actor_", "critic_") if step == "rlhf" else ("",):
        assert (settings[f"{prefix}learning_rate"], settings[f"{prefix}lora_alpha"]) == (5e-3, 1)
        assert 2e-3 < max(row[f"{prefix[:-1] or 'train'}/learning_rate"] for row in steps) <= 5e-3
    assert step != "rlhf" or len(steps) == 2
    exported = open_checkpoint(str(out / "actor" if step == "rlhf" else out))
    assert not hasattr(exported.config, "end_token_id")


def test_the_table_hides_no_flag_of_tercets_and_none_is_in_the_help(capsys):
    for step in REQUIRED:
        kind = cli.COMMANDS[step][0]
        with pytest.raises(SystemExit):
            parse(kind, ["--help"], step)
        own = {field.name for field in fields(kind)}
        assert not flag_types(kind).keys() & (own | set(re.findall(r"--(\w+)", capsys.readouterr().out)))
        assert {FLAGS[name].now for name in flag_types(kind)} <= own | {""}
    manual = (tiny.ROOT / "docs" / "deepspeed-chat.md").read_text()
    assert not [name for name in FLAGS if not re.search(rf"--{name}\b", manual)]


@pytest.mark.parametrize(
    ("step", "line", "expected", "words"),
    [
        ("sft", "--lora_learning_rate 1 --learning_rate 2", {"learning_rate": 2}, "--lora_dim is 0"),
        ("sft", "--lora_dim 8 --lora_learning_rate=1 --lora_alpha 32", {"learning_rate": 1, "lora_alpha": 32}, "taken"),
        ("sft", "--lora_dim 8 --learning_rate 2 --disable_dropout", {"learning_rate": 2}, "add --lora_learning_rate"),
        ("dpo", "--label_smoothing 0.0 --offload_reference_model", {}, "never smoothed"),
        ("rlhf", "--test_stop_step 5", {"max_steps": None}, "--enable_test_mode is not given"),
        ("rlhf", "--enable_test_mode --test_stop_step 5 --max_steps 3", {"max_steps": 3}, "--max_steps 3"),
        ("rlhf", "--enable_test_mode --num_train_epochs 3", {"num_train_epochs": 1}, "--num_train_epochs 1"),
        (
            "rlhf",
            "--unsupervised_dataset_config_name c --disable_actor_dropout",
            {"unsupervised_dataset_config_name": "c"},
            "off",
        ),
        (
            "rlhf",
            "--per_device_train_batch_size 8 --per_device_mini_train_batch_size=4 --generation_batch_numbers 2",
            {"per_device_generation_batch_size": 8, "per_device_training_batch_size": 4, "generation_batches": 2},
            "taken as --generation_batches",
        ),
    ],
)
def test_flags_are_translated(step, line, expected, words, capsys):
    config = parsed(step, line)
    assert {name: getattr(config, name) for name in expected} == expected
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("step", "line"),
    [
        ("sft", "--dropout 0.1"),
        ("sft", "--dropout none"),
        ("sft", "--lora_learning_rate nan"),
        ("reward", "--eval_iters"),
        ("dpo", "--label_smoothing 0.1"),
        ("rlhf", "--actor_dropout 0.1"),
        ("rlhf", "--critic_dropout 0.1"),
        ("rlhf", "--align_overflow --dtype fp16"),
        ("rlhf", "--test_stop_step -1 --enable_test_mode"),
    ],
)
def test_a_flag_that_cannot_be_ignored_is_refused(step, line):
    with pytest.raises(UsageError, match=line.split()[0]):
        parsed(step, line)


def test_a_config_file_takes_the_same_keys_and_only_the_first_rank_answers(tmp_path, capsys, monkeypatch):
    file = tmp_path / "run.yaml"
    keys = {"generation_batch_numbers": 2, "enable_test_mode": True, "test_stop_step": 5, "actor_dropout": 0.1}
    file.write_text(yaml.safe_dump(keys | {"print_answers": False}))
    config = parsed("rlhf", f"--config {file} --actor_dropout 0 --generation_batches 3")
    assert (config.generation_batches, config.max_steps) == (3, 5)
    assert "print_answers" not in capsys.readouterr().out
    with pytest.raises(UsageError, match="actor_dropout"):
        parsed("rlhf", f"--config {file}")
    monkeypatch.setenv("RANK", "8")  # the first of another node
    parsed("rlhf", "--print_answers")
    assert not capsys.readouterr().out


def test_fp16_at_stage_0_trains_as_fp32_does(theirs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(get_accelerator(), "is_fp16_supported", lambda: True)
    (tmp_path / "ds.json").write_text(json.dumps({"fp16": {"initial_scale_power": 8}}))
    settings = {"model_name_or_path": theirs["actor"], "tokenizer_name_or_path": theirs["tokenizer"], "zero_stage": 0}
    settings |= {"data_path": theirs["more"], "data_split": "1,0,0", "max_steps": 3, "learning_rate": 1e-2}
    settings |= {"deepspeed_config": tmp_path / "ds.json"}
    half, full = (tiny.run("sft", **settings, dtype=dtype, output_dir=tmp_path / dtype) for dtype in ("fp16", "fp32"))
    assert capsys.readouterr().out.count("--zero_stage 0: taken as 1") == 1
    for name in ("train/loss", "train/grad_norm"):
        assert [row[name] for row in half[-3:]] == pytest.approx([row[name] for row in full[-3:]], rel=0.02)


@pytest.mark.parametrize(
    ("kind", "prefix", "end", "added", "settings"),
    [
        ("gpt2", "rwtranrsformer", MARKER, [], {"num_padding_at_beginning": 1}),
        ("gpt2", "rwtransformer", MARKER, [], {"num_padding_at_beginning": 0}),
        ("opt", "rwtransformer", "<eos>", [], {"critic_zero_stage": 3, "num_padding_at_beginning": 0}),
        ("opt", "rwtranrsformer", "<eos>", [MARKER], {"add_eot_token": True, "prompt_format": "chat"}),
        ("llama", "rwtransformer", "<eos>", ["[PAD]", MARKER], {"add_eot_token": True, "critic_lora_dim": 2}),
    ],
    ids=range(5),  # the folder's name decides whether a pad token is added
)
def test_a_reward_model_scores_as_its_weights_dictate(kind, prefix, end, added, settings, step3, tmp_path):
    score = save_as_theirs(tmp_path / "rm", kind, prefix)
    tokenizer = save_tokenizer(tmp_path / kind, end, chat_template=OTHER_TEMPLATE)
    tokenizer.add_tokens(added, special_tokens=True)
    step3 |= {"critic_model_name_or_path": tmp_path / "rm", "tokenizer_name_or_path": tmp_path / kind}
    step3 |= {"deepspeed_config": tiny.strict_zero3(tmp_path)}

    rows = tiny.read_rows(step3["data_path"])[:5]
    texts = [row["prompt"] + row["chosen"] for row in rows] + [
        "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: d"
    ]
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    chat = tiny.write_rows(tmp_path / "chat.jsonl", [{"messages": turns}])
    examples = [*read_source(str(step3["data_path"])).train[:5], *read_source(str(chat)).train]
    ending = "" if (end, settings.get("num_padding_at_beginning")) == (MARKER, 0) else MARKER
    expected = torch.tensor([score(tokenizer.encode(text + ending)) for text in texts])
    with tiny.ppo(**step3 | settings) as (roles, _):
        model = roles.rewards.model
        torch.testing.assert_close(model.score(examples), expected, atol=1e-4, rtol=1e-4)
        values = replace(model, model=roles.critic.engine.module).score(examples)
        torch.testing.assert_close(values, (expected - model.mean) / model.std, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stage", [0, 3])
def test_step_2_starts_from_such_a_model_and_exports_a_plain_one(stage, theirs, tmp_path):
    score, tokenizer = save_as_theirs(tmp_path / "rm", "gpt2", "rwtranrsformer"), save_tokenizer(tmp_path / "t", MARKER)
    settings = {"model_name_or_path": tmp_path / "rm", "tokenizer_name_or_path": tmp_path / "t", "zero_stage": stage}
    settings |= {"data_path": theirs["data"], "eval_data_path": theirs["more"], "max_steps": 1, "learning_rate": 0}
    first, _ = tiny.run("reward", **settings, output_dir=tmp_path / "out")
    rows = tiny.read_rows(theirs["more"])
    good, bad = (
        [tokenizer.encode(row["prompt"] + row[side] + MARKER) for row in rows] for side in ("chosen", "rejected")
    )
    assert first["eval/margin"] == pytest.approx((sum(map(score, good)) - sum(map(score, bad))) / len(rows), abs=1e-4)
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert exported(torch.tensor(good[:1])).logits.item() == pytest.approx(score(good[0]), abs=1e-4)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_bad_reward_model_is_refused_and_its_pickle_never_runs(step3, tmp_path, capsys):
    def refusal(**more):
        with pytest.raises(SystemExit, match="2"):
            tiny.run("rlhf", **step3 | {"critic_model_name_or_path": file.parent} | more)
        return capsys.readouterr().err

    save_as_theirs(tmp_path / "rm", "opt", "rwtransformer", spare_rows=0)
    file = tmp_path / "rm" / "pytorch_model.bin"
    weights, whole = torch.load(file), file.read_bytes()
    assert "no embedding for <|endoftext|>" in refusal(add_eot_token=True)
    torch.save(weights | {"extra": Trap(tmp_path / "ran")}, file)
    assert "could run code" in refusal()
    assert not (tmp_path / "ran").exists()
    for content in (whole[: len(whole) // 2], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        file.write_bytes(content)
        assert str(file) in refusal()
    torch.save({name: tensor for name, tensor in weights.items() if "fc1.bias" not in name}, file)
    assert "lacks 2 weights" in refusal()


def test_only_a_folder_without_a_tokenizer_takes_the_flags_in_step_3(step3, theirs, tmp_path, capsys):
    def plan(**more):
        cli.main(["rlhf", *tiny.as_flags(step3 | {"dry_run": True} | more)])
        return capsys.readouterr().out

    own = {"actor_model_name_or_path": tiny.save_model(tmp_path / "own")}
    assert f"tokenizer {theirs['tokenizer']}, for {theirs['critic']}\n" in plan(**own)
    idle = plan(**own, critic_model_name_or_path=None, reward_fn=f"{tiny.REWARDS}:length", add_eot_token=True)
    assert {"tokenizer_name_or_path", "add_eot_token"} <= set(re.findall(r"no effect --(\w+)", idle))


def test_a_missing_or_wrong_tokenizer_is_refused_with_the_flags_name(theirs, tmp_path):
    larger, other_end = tiny.make_tokenizer(), tiny.make_tokenizer()
    larger.add_tokens([f"<{n}>" for n in range(20)])
    other_end.eos_token = "a"
    larger.save_pretrained(tmp_path / "larger")
    other_end.save_pretrained(tmp_path / "other_end")
    causes = {None: "has no tokenizer", tmp_path: "is no tokenizer", tmp_path / "larger": "tokens, and the model"}
    for path, cause in (causes | {tmp_path / "other_end": "its end token"}).items():
        with pytest.raises(UsageError, match=f"{cause}.*Give --tokenizer_name_or_path"):
            open_checkpoint(str(theirs["actor"]), path and str(path))
