"""Says plainly what went wrong when memory, the disk or another rank gives out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from safetensors import SafetensorError

from tercet.config.errors import RankError, RunError, first_line
from tercet.runtime import ranks

SMALLER_PASSES = "Lower --max_tokens_per_micro_batch"
SMALLER_MODELS = "use {0}zero_stage 3 on several GPUs, --offload, or {0}lora_dim 16"
CURES = {
    "generate": f"{SMALLER_PASSES} or --max_answer_seq_len, or under ZeRO-3 use --rollout_backend deepspeed",
    "step": f"{SMALLER_PASSES}, add --gradient_checkpointing, or {SMALLER_MODELS.format('--')}",
    "actor": f"{SMALLER_PASSES}, add --actor_gradient_checkpointing, or {SMALLER_MODELS.format('--actor_')}",
    "critic": f"{SMALLER_PASSES}, add --critic_gradient_checkpointing, or {SMALLER_MODELS.format('--critic_')}",
    "reference": f"{SMALLER_PASSES}, or add --offload_reference_model",
    "reward": f"{SMALLER_PASSES}, or add --offload_reward_model",
}
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|NCCL communicator was aborted")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def explained(phase: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            cure = CURES.get(phase, f"{SMALLER_PASSES}, or use ZeRO stage 3, --offload or LoRA")
            message = f"Rank {ranks.rank()} ran out of memory in the {phase} phase. {cure}. --dry_run gives estimates."
            raise RankError(message) from error
        if isinstance(error, torch.distributed.DistError) or LOST_PEER.search(str(error)):
            raise RankError("Another rank has died. The same command resumes from the last checkpoint.") from error
        raise
    except (OSError, SafetensorError) as error:
        if not re.search("No space left|quota exceeded|File too large", str(error)):
            raise
        raise RunError(f"Cannot write: {first_line(error)}. Make room, and run the same command again.") from error
