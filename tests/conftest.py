import os
import random
import tempfile
from types import SimpleNamespace

# The exact comparisons are made on the CPU in fp32. `TERCET_TEST_GPU=1 pytest tests/test_gpu.py` sees the GPU.
if "TERCET_TEST_GPU" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more, and lose much on a busy machine
os.environ["HF_ASSETS_CACHE"] = (data_cache := tempfile.TemporaryDirectory()).name

import hypothesis
import pytest
import tiny

from tercet.tools import reviews

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A tiny Llama, the demo's kind of data, and that model's steps 1 and 2."""
    root, rng = tmp_path_factory.mktemp("world"), random.Random(0)
    world = SimpleNamespace(
        base=tiny.save_model(root / "base", initializer_range=0.05),
        demonstrations=tiny.write_rows(root / "sft.jsonl", reviews.demonstrations(800, reviews.THINGS, rng)),
        pairs=tiny.write_rows(root / "pairs.jsonl", reviews.pairs(600, reviews.THINGS, rng)),
        prompts=tiny.write_rows(root / "prompts.jsonl", reviews.prompts(reviews.THINGS)),
        sft=root / "sft",
        reward=root / "reward",
    )
    first = {"model_name_or_path": world.base, "data_path": world.demonstrations, "num_train_epochs": 4}
    tiny.run("sft", **first, output_dir=world.sft, learning_rate=1e-2)
    second = {"model_name_or_path": world.sft, "data_path": world.pairs, "data_split": "0,1,0", "num_train_epochs": 2}
    tiny.run("reward", **second, output_dir=world.reward, learning_rate=3e-3)
    return world


@pytest.fixture
def flags(world, tmp_path):
    """Settings for a short run of each step."""
    out = {"output_dir": tmp_path / "out", "max_steps": 2}
    return {
        "sft": out | {"model_name_or_path": world.base, "data_path": world.demonstrations, "learning_rate": 1e-3},
        "reward": out | {"model_name_or_path": world.sft, "data_path": world.pairs, "learning_rate": 1e-3},
        "dpo": out | {"model_name_or_path": world.sft, "data_path": world.pairs, "learning_rate": 1e-3},
        "rlhf": out
        | {
            "actor_model_name_or_path": world.sft,
            "reward_model_name_or_path": world.reward,
            "data_path": world.prompts,
            "max_answer_seq_len": 24,
            "actor_learning_rate": 1e-3,
            "critic_learning_rate": 1e-3,
        },
    }
