"""Prints the memory estimate and the `auto` settings for models and GPUs, as docs/scaling.md tabulates them."""

import tokenizers
import transformers
from workloads import SHAPES

from tercet.config.rlhf import RlhfConfig
from tercet.config.supervised import SftConfig
from tercet.models.loading import Checkpoint
from tercet.models.memory import Role, estimate, fit_memory, peak
from tercet.stages.rlhf.inputs import Inputs

# The step, the actor, the critic, LoRA's rank, the GPUs and their GiB.
CASES = [
    ("sft", "llama-3.2-1b", None, 0, 1, 40),
    ("sft", "llama-3.1-8b", None, 16, 1, 40),
    ("sft", "llama-3.1-8b", None, 0, 8, 80),
    ("sft", "llama-3.1-70b", None, 0, 32, 80),
    ("rlhf", "qwen2.5-1.5b", "qwen2.5-1.5b", 16, 1, 24),
    ("rlhf", "llama-3.2-1b", "llama-3.2-1b", 0, 1, 80),
    ("rlhf", "llama-3.1-8b", "llama-3.1-8b", 16, 1, 80),
    ("rlhf", "llama-3.1-8b", "llama-3.1-8b", 0, 8, 80),
    ("rlhf", "llama-3.1-70b", "llama-3.1-8b", 0, 32, 80),
]


def checkpoint(shape):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    return Checkpoint(shape, transformers.AutoConfig.for_model(**SHAPES[shape], num_labels=1), tokenizer, None)


for step, actor, critic, lora, gpus, gib in CASES:
    common = {"data_path": ("data",), "dtype": "bf16"}
    scorer = checkpoint(critic or actor)
    paths = {"actor_model_name_or_path": actor, "reward_model_name_or_path": scorer.path}
    config = RlhfConfig(**common, **paths, actor_lora_dim=lora, critic_lora_dim=lora)
    roles = Inputs(checkpoint(actor), scorer, scorer, [], None, []).roles(config)
    if step == "sft":
        config = SftConfig(**common, model_name_or_path=actor, lora_dim=lora)
        roles = [Role("model", checkpoint(actor))]
    config = fit_memory(config, roles, config.longest_row, gpus, gib * 2**30, "cuda")
    tokens, chosen = config.max_tokens_per_micro_batch, config.optimization(roles[0].prefix)
    size = peak([estimate(role, config, max(tokens, config.longest_row), gpus, "cuda") for role in roles]) / 2**30
    models = actor if critic in (None, actor) else f"{actor}, critic {critic}"
    settings = [f"LoRA {lora}"] * bool(lora) + [f"ZeRO {chosen.zero_stage}"]
    settings += ["checkpointing"] * chosen.gradient_checkpointing
    print(f"| {step} | {models} | {gpus} x {gib} | {', '.join(settings)} | {tokens:,} | {size:.0f} |")
