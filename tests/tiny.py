"""Tiny real models, tokenizers and data, and the ways in which tests run Tercet on them."""

import functools
import json
import os
import random
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from tercet import cli
from tercet.config.parse import parse
from tercet.config.rlhf import RlhfConfig
from tercet.data.layouts import recognise
from tercet.data.packing import Tokens
from tercet.data.tokens import Encoder
from tercet.models.loading import load_policy, open_checkpoint
from tercet.models.probe import choose_path
from tercet.stages.common.prepare import prepare
from tercet.stages.rlhf.inputs import open_inputs
from tercet.stages.rlhf.roles import plan_roles, start_roles
from tercet.tools import reviews

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
FOLDERS = {"sft": "step1_sft", "reward": "step2_reward", "rlhf": "step3_rlhf", "dpo": "step2_dpo"}
REWARDS = ROOT / "tests" / "reward_functions.py"
VOCABULARY = 600
EOS = 0

WIDTHS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
GROUPED = WIDTHS | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma2": GROUPED
    | {"sliding_window": 4, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 6},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "gpt_neox": WIDTHS | {"intermediate_size": 64},
    "opt": WIDTHS | {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.2},
    "phi": WIDTHS | {"intermediate_size": 64},  # its output layer has a bias
    "granite": GROUPED | {"logits_scaling": 3.0},
    "gpt_oss": GROUPED | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},  # attention sinks
}
BLOOM = {"hidden_size": 32, "n_layer": 2, "n_head": 4}


@functools.cache
def _trained_tokenizer():
    core = tokenizers.ByteLevelBPETokenizer()
    rows = reviews.demonstrations(400, reviews.THINGS, random.Random(0))
    texts = [
        f"\n\nHuman: {row['messages'][0]['content']}\n\nAssistant: {row['messages'][1]['content']}" for row in rows
    ]
    core.train_from_iterator(texts, vocab_size=VOCABULARY, special_tokens=["<eos>"], show_progress=False)
    return core.to_str()


def make_tokenizer():
    """Like GPT-2's: bytes and merges, no template, and one special token that both ends and pads."""
    core = tokenizers.Tokenizer.from_str(_trained_tokenizer())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", pad_token="<eos>")


def save_model(folder, kind="llama", **changes):
    """Its weights are large enough for attention, positions and masks to matter."""
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "eos_token_id": EOS, "bos_token_id": EOS}
    settings |= {"pad_token_id": None} | (BLOOM if kind == "bloom" else ARCHITECTURES.get(kind, GROUPED)) | changes
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def packed_policy(folder, dtype="fp32", temperature=1.0):
    policy = load_policy(open_checkpoint(str(folder)), dtype, temperature)
    assert choose_path(policy) is None
    return policy


def stock_model(folder, like):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=like.dtype)
    return model.to(like.device)


def stock_logprobs(model, ids, temperature=1.0):
    """Of each token after the first, from transformers' own forward pass over this sequence alone."""
    ids = torch.as_tensor(np.array(ids), device=model.device).long()
    logits = model(ids[None]).logits[0, :-1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def random_ids(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, VOCABULARY, size=length) for length in lengths]


def read_everywhere(ids):
    return Tokens(ids, np.arange(len(ids) - 1))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def as_flags(settings):
    flags = []
    for key, value in settings.items():
        if value is not None:
            flags += [f"--{key}", *([] if value is True else map(str, value if isinstance(value, list) else [value]))]
    return flags


def run(step, **settings):
    """Runs a step in this process, through the command line's entry point. Returns its metrics."""
    cli.main([step, *as_flags(settings)])
    return read_rows(Path(settings["output_dir"]) / "metrics.jsonl")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rendezvous():
    return ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]


def launch(launcher, step, **settings):
    """Runs a step as a user would, from its folder."""
    local = rendezvous()
    command = {
        "python": [sys.executable, "main.py"],
        "tercet": [BIN / "tercet", step],
        "deepspeed": [BIN / "deepspeed", *local, "main.py"],
        "deepspeed module": [BIN / "deepspeed", *local, "--module", "tercet", step],
        "deepspeed x2": [BIN / "deepspeed", *local, "--num_gpus=2", "main.py"],
        "torchrun x2": [BIN / "torchrun", *local, "--nproc_per_node=2", "main.py"],
    }[launcher]
    return shell([*command, *as_flags(settings)], cwd=ROOT / "training" / FOLDERS[step])


def spawn(command, cwd=ROOT):
    inherited = {key: value for key, value in os.environ.items() if key not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    return subprocess.Popen(command, cwd=cwd, env=inherited, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def shell(command, cwd=ROOT):
    process = spawn(command, cwd)
    try:
        stdout, stderr = process.communicate(timeout=300)
    except subprocess.TimeoutExpired:
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            each.kill()
        raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


@contextmanager
def ppo(**settings):
    """Step 3's models and prompts as they are before the first rollout."""
    config = parse(RlhfConfig, as_flags(settings), "tercet rlhf")
    inputs = open_inputs(config)
    run = prepare(config.fitted_to(128), inputs.roles(config))
    questions, _ = run.encode(Encoder.question, run.config.max_prompt_seq_len, "--max_prompt_seq_len")
    plan_roles(run, inputs, 10)
    with run.started(10):
        yield start_roles(run, inputs, questions, 10), questions
    shutil.rmtree(run.folder)  # no run has been made there


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_run(folder, expected_folder):
    rows, expected_rows = (read_rows(path / "metrics.jsonl") for path in (folder, expected_folder))
    for row, expected in zip(rows, expected_rows, strict=True):
        results = {name: value for name, value in expected.items() if not name.startswith("perf/")}
        assert {name: row[name] for name in results} == pytest.approx(results, rel=1e-4, abs=2e-5)
    for file in sorted(expected_folder.rglob("model.safetensors")):
        ours = weights(folder / file.parent.relative_to(expected_folder))
        torch.testing.assert_close(ours, weights(file.parent), atol=2e-4, rtol=0)


def on_two_ranks(runs):
    """Runs pairs of a step and its settings, one after another."""
    commands = json.dumps([[step, *as_flags(settings)] for step, settings in runs])
    result = shell([BIN / "torchrun", *rendezvous(), "--nproc_per_node=2", "tests/many_runs.py", commands])
    assert result.returncode == 0, result.stdout[-1500:] + result.stderr[-6000:]
    return result


def strict_zero3(folder):
    """Settings under which ZeRO-3 keeps no weight whole. By default it keeps all of a tiny model's, hiding faults."""
    names = "max_reuse_distance", "max_live_parameters", "prefetch_bucket_size", "param_persistence_threshold"
    (folder / "zero3.json").write_text(json.dumps({"zero_optimization": {f"stage3_{name}": 0 for name in names}}))
    return folder / "zero3.json"


def for_each_model(step, **settings):
    """In step 3, the settings for both the actor and the critic."""
    return {
        prefix + key: value
        for key, value in settings.items()
        for prefix in [[""], ["actor_", "critic_"]][step == "rlhf"]
    }


def batch(step, rows):
    names = ["generation", "training"] if step == "rlhf" else ["train"]
    return {f"per_device_{name}_batch_size": rows for name in names}


def example(row):
    reading = recognise(row, "", {})
    return reading and reading.example
