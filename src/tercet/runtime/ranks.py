"""The processes of a run, their devices, and the little that they tell each other."""

import atexit
import ctypes
import os
import platform
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import deepspeed
import psutil
import torch
import torch.distributed as dist

Value = TypeVar("Value")

# How long a rank waits for another's long answers, slow reward function or export. Launchers notice a dead one.
PATIENCE = timedelta(hours=6)


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main() -> bool:
    return rank() == 0


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def start() -> None:
    """Joins the launcher's process group, or makes a group of one."""
    if dist.is_initialized():
        return
    on_gpu = device().type == "cuda"
    backend = "nccl" if on_gpu else "gloo"
    if on_gpu:
        torch.cuda.set_device(device())
    else:
        _tune_cpu()
    if count() == 1:  # needs no port, so any number of such runs can share a machine
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=os.environ.get("LOCAL_RANK", "0"))
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    # Otherwise the first start on a CPU compiles a shared-memory op for over a minute, and leaks /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=PATIENCE)
    atexit.register(dist.destroy_process_group)
    if count() > 1:
        # Gloo's threads need the interpreter to free their last tensors, and abort the process if it has gone.
        atexit.register(time.sleep, 0.25)


@contextmanager
def leaving_on_error() -> Iterator[None]:
    """After an error the other ranks may be stuck or gone, and closing the group would wait for them."""
    try:
        yield
    except BaseException:
        atexit.unregister(dist.destroy_process_group)
        raise


def _tune_cpu() -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // _count_on_node()))
    # oneDNN, and torch's wrapper of it, each keep 1,024 kernels. Every new token count adds some: gigabytes in all.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor is mapped anew and faulted in page by page, which takes a third of a step.
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)


def total(tensor: torch.Tensor) -> torch.Tensor:
    """Sums a tensor over the ranks, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def gathered(value: Value) -> list[Value]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def my_part(items: int) -> slice:
    return slice(items * rank() // count(), items * (rank() + 1) // count())


def smallest(value: int) -> int:
    """The least of the ranks' values. Of truth values, whether all ranks agree."""
    return min(gathered(int(value)))


def total_memory() -> int:
    """Bytes of memory per rank."""
    if device().type == "cuda":
        return torch.cuda.mem_get_info()[1]
    return psutil.virtual_memory().total // _count_on_node()


def free_memory() -> int:
    """Bytes that this rank could allocate now."""
    if device().type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return psutil.virtual_memory().available // _count_on_node()


def peak_memory() -> int:
    """The most bytes that this rank has held on its device."""
    if device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _count_on_node() -> int:
    # torchrun sets the first name, DeepSpeed's launcher the second.
    return int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", 1)))
