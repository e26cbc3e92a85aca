"""FlashAttention and the CUDA graph. Run with `TERCET_TEST_GPU=1 scripts/test.sh tests/test_gpu.py`."""

import numpy as np
import pytest
import tiny
import torch

from tercet.data.packing import pack
from tercet.rollout.decoder import Decoder
from tercet.rollout.sampling import Sampling

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and TERCET_TEST_GPU=1")
KINDS = ["llama", "qwen3", "mistral", "gemma2", "gpt2", "gpt_neox", "opt"]
TOLERANCES = [("fp32", 1e-4), ("bf16", 0.05)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_packed_logprobs_and_gradients(kind, dtype, tolerance, tmp_path):
    policy = tiny.packed_policy(tiny.save_model(tmp_path, kind), dtype)
    stock, (a, b, c) = tiny.stock_model(tmp_path, like=policy.model), tiny.random_ids([70, 2, 33])
    rows = [tuple(map(tiny.read_everywhere, row)) for row in [(a,), (b,), (c, np.concatenate([c[:9], a]))]]
    ours = policy(pack(rows, policy.model.device))
    theirs = torch.cat([tiny.stock_logprobs(stock, sequence.ids) for row in rows for sequence in row])
    assert (ours - theirs).abs().mean() < tolerance
    mine, expected = (
        torch.cat([g.float().flatten() for g in torch.autograd.grad(out.mean(), list(model.parameters()))])
        for out, model in ((ours, policy), (theirs, stock))
    )
    assert (mine - expected).norm() < 2 * tolerance * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_the_captured_decoder(kind, dtype, tolerance, tmp_path):
    policy = tiny.packed_policy(tiny.save_model(tmp_path, kind), dtype, temperature=0.7)
    stock, prompts = tiny.stock_model(tmp_path, like=policy.model), tiny.random_ids([1, 17, 5, 9, 3, 12, 2])
    decoder = Decoder(policy, Sampling(40, list(range(20)), top_p=0.95), 3, 17, 24)
    answers = decoder.generate(prompts, [n << 32 for n in range(7)])
    assert decoder.graph is not None
    for prompt, tokens, logprobs, n in zip(prompts, answers.tokens, answers.logprobs, answers.lengths, strict=True):
        expected = tiny.stock_logprobs(stock, [*prompt, *tokens[:n].tolist()], 0.7)[len(prompt) - 1 :]
        assert (logprobs[:n] - expected).abs().mean() < 2 * tolerance


def test_a_model_that_waits_for_the_host_decodes_uncaptured(tmp_path):
    policy = tiny.packed_policy(tiny.save_model(tmp_path), "bf16")
    policy.model.model.norm.register_forward_hook(lambda _, __, out: out if out.sum().item() else None)
    decoder = Decoder(policy, Sampling(8, []), 2, 5, 24)
    assert decoder.generate(tiny.random_ids([5, 3]), [0, 99]).lengths.tolist() == [8, 8]
    assert decoder.graph is None


@pytest.mark.parametrize("backend", ["fast", "deepspeed"])
def test_ppo_learns(backend, flags):
    settings = {"max_steps": 12, "ppo_epochs": 2, "generation_batches": 2, "rollout_backend": backend}
    steps = tiny.run("rlhf", **flags["rlhf"] | settings)[1:]
    assert min(step["reward/mean"] for step in steps[-3:]) > steps[0]["reward/mean"]
    assert backend == "deepspeed" or max(step["rollout/logprob_gap"] for step in steps) < 0.05


@torch._dynamo.config.patch(suppress_errors=False)
def test_a_compiled_run_keeps_its_graph_and_its_logprobs(flags, capsys):
    steps = tiny.run("rlhf", **flags["rlhf"] | {"max_steps": 4, "ppo_epochs": 2, "top_p": 0.95}, compile="true")[1:]
    assert "as a CUDA graph" in capsys.readouterr().out
    assert max(step["rollout/logprob_gap"] for step in steps) < 0.05
