"""The packed path gives what transformers' own forward pass gives, or is not taken."""

import copy

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tercet.data.packing import MIN_SHARED, Tokens, deal, micro_batches, pack, row_costs
from tercet.models import attention, linear, packed
from tercet.models.loading import load_policy, open_checkpoint
from tercet.models.probe import choose_path

CPU = torch.device("cpu")


def assert_matches_stock(policy, folder, rows, tolerance=1e-4):
    stock = tiny.stock_model(folder, like=policy.model)
    ours = policy(pack(rows, CPU))
    theirs = torch.cat([tiny.stock_logprobs(stock, s.ids, policy.temperature)[s.reads] for row in rows for s in row])
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
    weights = torch.linspace(-1, 2, len(ours)) / len(ours)
    (ours @ weights).backward()
    (theirs @ weights).backward()
    for (name, mine), expected in zip(policy.model.named_parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, expected.grad, atol=tolerance, rtol=0, msg=name)


def uneven_rows():
    """Single sequences, a pair that shares a prompt, and one whose second sequence is all shared."""
    a, b, c, d = tiny.random_ids([19, 2, 11, 6])
    pairs = [(c, np.concatenate([c[:7], d])), (d, d[:3])]
    return [tuple(map(tiny.read_everywhere, row)) for row in [(a,), (b,), *pairs]]


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_logprobs_and_gradients_match_the_stock_forward_pass(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(packed.CHUNK_ELEMENTS, "cpu", 7 * tiny.VOCABULARY)
    policy = tiny.packed_policy(tiny.save_model(tmp_path, kind), temperature=0.7).train()
    assert_matches_stock(policy, tmp_path, uneven_rows())


def test_a_groups_prompt_is_computed_once_and_changes_nothing(tmp_path):
    prompts, answers = tiny.random_ids([30, 24]), tiny.random_ids([3, 5, 1, 4, 2, 6], seed=1)
    rows = [(tiny.read_everywhere(np.concatenate([prompts[n % 2], answer])),) for n, answer in enumerate(answers)]
    (order,) = deal(rows, padded=False, budget=999, ranks=1)
    rows = [rows[index] for index in order]
    assert len(pack(rows, CPU).tokens) == 30 + 24 + 21
    assert_matches_stock(tiny.packed_policy(tiny.save_model(tmp_path)).train(), tmp_path, rows)


def test_gradient_checkpointing_changes_nothing(tmp_path):
    policy = tiny.packed_policy(tiny.save_model(tmp_path)).train()
    policy.enable_checkpointing()
    assert_matches_stock(policy, tmp_path, uneven_rows())


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bloom", {}, "attention interface"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "attention interface"),
        ("llama4_text", {"intermediate_size_mlp": 64, "num_local_experts": 2}, "attention interface"),
        ("falcon_h1", {"lm_head_multiplier": 3.0, "mamba_d_ssm": 32, "mamba_n_heads": 4}, "output layer"),
    ],
)
def test_a_model_that_fails_the_probe_is_right_on_the_fallback(kind, changes, reason, tmp_path):
    policy = load_policy(open_checkpoint(str(tiny.save_model(tmp_path, kind, **changes))), "fp32")
    assert reason in choose_path(policy)
    assert not policy.packed
    assert_matches_stock(policy, tmp_path, uneven_rows(), tolerance=1e-3 if kind == "falcon_h1" else 1e-4)


def test_longrope_limits_the_context_to_where_sequences_leave_each_other_alone(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    tiny.save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    context = open_checkpoint(str(tmp_path)).context
    rows = [(tiny.read_everywhere(ids),) for ids in tiny.random_ids([20, context])]
    assert_matches_stock(tiny.packed_policy(tmp_path), tmp_path, rows)


def test_the_probe_sees_a_leak_between_sequences(tmp_path):
    policy = load_policy(open_checkpoint(str(tiny.save_model(tmp_path))), "fp32")
    policy.model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out.cumsum(1))
    assert "differ" in choose_path(policy)


def test_an_unknown_attention_argument_is_not_ignored():
    x = torch.zeros(1, 1, 2, 8)
    with pytest.raises(attention.Unsupported, match="position_bias"):
        attention.attention(None, x, x, x, position_bias=x)


def test_no_tokens_by_vocabulary_tensor_is_made_or_kept(tmp_path, monkeypatch):
    monkeypatch.setitem(packed.CHUNK_ELEMENTS, "cpu", 8 * tiny.VOCABULARY)
    policy = tiny.packed_policy(tiny.save_model(tmp_path))
    rows = [(Tokens(ids, np.arange(40, 59)),) for ids in tiny.random_ids([60, 60])]
    chunks, kept, logits = [], [], policy.logits
    monkeypatch.setattr(policy, "logits", lambda hidden: chunks.append(len(hidden)) or logits(hidden))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        out = policy(pack(rows, CPU), entropy="trained")
    assert chunks == [8, 8, 8, 8, 6]  # the 38 answer tokens, and none of the prompts'
    wide = {shape for shape in kept if tiny.VOCABULARY in shape and shape.numel() != policy.head.weight.numel()}
    assert wide == {(6, tiny.VOCABULARY)}  # the last chunk alone
    stock = tiny.stock_model(tmp_path, like=policy.model)(torch.tensor(rows[0][0].ids)[None]).logits[0, 40:59]
    torch.testing.assert_close(out[:19, 1], torch.distributions.Categorical(logits=stock).entropy())


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_wide_layers_match_through_onednn(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "HAS_AVX512", True)
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 2**16)
    wide = {"n_embd": 256} if kind == "gpt2" else {"hidden_size": 256, "intermediate_size": 256, "mlp_bias": True}
    policy = tiny.packed_policy(tiny.save_model(tmp_path, kind, initializer_range=0.05, **wide))
    assert any("forward" in vars(module) for module in policy.modules()) == linear.HAS_ONEDNN
    assert_matches_stock(policy, tmp_path, uneven_rows())
    twin = copy.deepcopy(policy)
    assert all(module.forward.__self__ is module for module in twin.modules())


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("rows", [1, 5, 40])
@torch.no_grad()
def test_linear_takes_strided_inputs_of_few_rows_or_many(has_avx512, rows, monkeypatch):
    monkeypatch.setattr(linear, "HAS_AVX512", has_avx512)
    torch.manual_seed(rows)
    x, bias = torch.randn(256, rows, 2).permute(2, 1, 0), torch.randn(1100)
    for weight in (torch.randn(256, 1100).T, torch.randn(1100, 256)):
        torch.testing.assert_close(linear.linear(x, weight, bias), F.linear(x, weight, bias), atol=2e-4, rtol=0)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("decoding", [False, True])
def test_torch_still_takes_our_call_of_its_flash_op(window, decoding):
    """On the meta device, which checks arguments and shapes. The numbers are in test_gpu.py."""
    q, k = (torch.empty(6, heads, 8, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    bounds = torch.empty(3, device="meta", dtype=torch.int32)
    options = attention.Options(0.3, window, None, None)
    assert attention.flash(q, k, k, bounds, bounds, 3, 3, options, bounds[1:] if decoding else None).shape == q.shape


@given(st.lists(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=3), min_size=1))
def test_packing_keeps_every_sequence(nested):
    rows = [tuple(Tokens(np.array(ids), np.arange(len(ids))) for ids in row) for row in nested]
    batch, whole = pack(rows, CPU), [ids for row in nested for ids in row]
    assert batch.tokens[batch.reads].tolist() == [token for ids in whole for token in ids]
    assert batch.positions[batch.reads].tolist() == [n for ids in whole for n in range(len(ids))]
    assert len(batch.tokens) == sum(row_costs(rows, padded=False))
    if batch.expand is not None:
        assert batch.expand[batch.contract].tolist() == list(range(len(batch.tokens)))


@given(st.lists(st.integers(1, 60), min_size=1, max_size=80), st.integers(1, 100), st.integers(1, 4))
def test_micro_batches_hold_each_row_once_within_the_budget(costs, budget, ranks):
    batches = micro_batches(costs, budget, ranks)
    assert sorted(index for batch in batches for index in batch) == list(range(len(costs)))
    assert len(batches) % ranks == 0
    assert all(len(batch) == 1 or sum(costs[index] for index in batch) <= budget for batch in batches)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 40)), min_size=1), st.integers(1, 300), st.integers(1, 3))
def test_rows_that_start_alike_are_dealt_whole_and_within_the_budget(shapes, budget, ranks):
    prompts, answers = tiny.random_ids([3, MIN_SHARED, 50]), tiny.random_ids([n for _, n in shapes], seed=1)
    whole = [np.concatenate([prompts[prompt], answer]) for (prompt, _), answer in zip(shapes, answers, strict=True)]
    rows = [(Tokens(ids, np.arange(len(ids))),) for ids in whole]
    batches = deal(rows, False, budget, ranks)
    assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    for indices in filter(None, batches):
        batch = pack([rows[index] for index in indices], CPU)
        assert batch.tokens[batch.reads].tolist() == [token for index in indices for token in whole[index]]
        assert len(indices) == 1 or len(batch.tokens) <= budget
