"""What is timed: model shapes with random weights, and rows of random tokens."""

import gzip
import json
import random
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
import transformers

SPECIAL_TOKENS = ("<pad>", "<eos>")
LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 8192}
OPT = {"model_type": "opt", "vocab_size": 50272, "num_hidden_layers": 24}


def _llama(vocabulary, width, inner, layers, heads, kv_heads):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return LLAMA | dict(zip(names.split(), (vocabulary, width, inner, layers, heads, kv_heads), strict=True))


SHAPES = {
    "tiny": _llama(4096, 64, 128, 2, 4, 2),
    "small": _llama(8192, 256, 768, 4, 4, 2),
    "small-qwen": _llama(8192, 256, 768, 4, 4, 2) | {"model_type": "qwen3", "head_dim": 64},
    "distilgpt2": {"model_type": "gpt2", "vocab_size": 50257, "n_layer": 6},
    "smollm2-135m": _llama(49152, 576, 1536, 30, 9, 3),
    "llama-3.2-1b": _llama(128256, 2048, 8192, 16, 32, 8),
    "llama-3.1-8b": _llama(128256, 4096, 14336, 32, 32, 8) | {"tie_word_embeddings": False},
    "llama-3.1-70b": _llama(128256, 8192, 28672, 80, 64, 8) | {"tie_word_embeddings": False},
    "qwen2.5-1.5b": _llama(151936, 1536, 8960, 28, 12, 2) | {"model_type": "qwen2"},
    "qwen2.5-0.5b": _llama(151936, 896, 4864, 24, 14, 2) | {"model_type": "qwen2"},
    "opt-1.3b": OPT | {"hidden_size": 2048, "ffn_dim": 8192, "num_attention_heads": 32},
    "opt-350m": OPT
    | {
        "hidden_size": 1024,
        "ffn_dim": 4096,
        "num_attention_heads": 16,
        "word_embed_proj_dim": 512,
        "do_layer_norm_before": False,
    },
}


@dataclass(frozen=True)
class Workload:
    kind: str
    """sft, reward, ppo, grpo, or generate for a rollout alone."""
    shape: str
    rows: int
    """In one update."""
    answer_tokens: int = 0
    prompt_tokens: int | None = None
    """None takes the lengths of dialogues."""
    critic_shape: str | None = None
    max_characters: int | None = None
    samples: int = 1
    """Of the rows, how many answer one prompt."""
    stop_share: float = 0.0
    """Of the vocabulary, how much ends an answer."""

    @property
    def step(self):
        return self.kind if self.kind in ("sft", "reward") else "rlhf"

    @property
    def prompts(self):
        return self.rows // self.samples


WORKLOADS = {
    "C1": Workload("ppo", "smollm2-135m", 8, answer_tokens=32, max_characters=900),
    "C2": Workload("sft", "smollm2-135m", 8, max_characters=900),
    "C3": Workload("reward", "smollm2-135m", 8, max_characters=900),
    "Q1": Workload("ppo", "distilgpt2", 16, answer_tokens=20, prompt_tokens=5),
    "W1": Workload("ppo", "llama-3.2-1b", 64, answer_tokens=256, prompt_tokens=256),
    "W2": Workload("ppo", "opt-1.3b", 64, answer_tokens=256, prompt_tokens=256, critic_shape="opt-350m"),
    "W3": Workload("generate", "llama-3.2-1b", 64, answer_tokens=256, prompt_tokens=256),
    "W4": Workload("grpo", "llama-3.2-1b", 128, answer_tokens=256, prompt_tokens=256, samples=8),
    "W5": Workload("sft", "llama-3.2-1b", 16),
    "W6": Workload("reward", "llama-3.2-1b", 16),
}


def word(token):
    return chr(0x20000 + token) if token >= len(SPECIAL_TOKENS) else SPECIAL_TOKENS[token]


def score(prompts, answers, rows):
    """The reward function of the workloads that have no reward model."""
    return [ord(answer[0]) % 2 if answer else 0 for answer in answers]


def save_model(shape, auto, folder, dtype, stop_share=0.0):
    """With a tokenizer of one character per token, so that text and tokens convert exactly.

    Returns the number of weights in its layers, and in its head.
    """
    settings = SHAPES[shape] | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "num_labels": 1}
    config = transformers.AutoConfig.for_model(**settings)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = auto.from_config(config, dtype=dtype)
    if stop_share:
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=list(range(1, int(stop_share * config.vocab_size)))
        )
    model.save_pretrained(folder)
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word(n): n for n in range(config.vocab_size)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
    tokenizer.save_pretrained(folder)
    return model.base_model.num_parameters(exclude_embeddings=True), model.get_input_embeddings().weight.numel()


def arithmetic(workload, rows, policy, scorer):
    """The operations that the rows' matrix products need, with a shared prompt counted once and no attention."""
    prompts, chosen, rejected = (sum(len(row[name]) for row in rows) for name in ("prompt", "chosen", "rejected"))
    answers = len(rows) * workload.samples * workload.answer_tokens or chosen
    forward = 2 * (policy[0] * (prompts + answers) + policy[1] * answers)
    if workload.kind == "reward":
        return 6 * scorer[0] * (prompts + chosen + rejected)
    # Training is three forward passes' worth. PPO adds generation, the reference, the critic and the reward model.
    passes = {"generate": 1, "sft": 3, "grpo": 4, "ppo": 5}[workload.kind]
    return passes * forward + (8 * scorer[0] * (prompts + answers) if workload.kind == "ppo" else 0)


def make_rows(workload, count, dialogues):
    """Rows of `prompt`, `chosen` and `rejected`, as token ids."""
    rng = random.Random(0)
    if workload.prompt_tokens:
        lengths = [(workload.prompt_tokens, 1, 1)] * count
    elif dialogues:
        lengths = _dialogue_lengths(dialogues, workload.max_characters, count, rng)
    else:  # about as long and as uneven as HH helpful-base
        lengths = [[min(250, 2 + int(rng.lognormvariate(mu, 0.9))) for mu in (4.1, 3.7, 3.5)] for _ in range(count)]
    tokens = range(len(SPECIAL_TOKENS), SHAPES[workload.shape]["vocab_size"])
    columns = ("prompt", "chosen", "rejected")
    return [{name: rng.choices(tokens, k=n) for name, n in zip(columns, row, strict=True)} for row in lengths]


def _dialogue_lengths(path: Path, max_characters, count, rng):
    rows = []
    with gzip.open(path, "rt", encoding="utf-8") as file:
        for row in map(json.loads, file):
            prompt, speaker, chosen = row["chosen"].rpartition("Assistant:")
            texts = prompt + speaker, chosen, row["rejected"].rpartition("Assistant:")[2]
            if all(texts) and (not max_characters or max(map(len, texts)) < max_characters):
                rows.append(texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    return [[len(tokenizer.encode(text)) for text in texts] for texts in rng.sample(rows, count)]
