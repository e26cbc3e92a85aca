"""The mathematics, against hand calculations and plain loops."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tercet.algorithms.advantages import gae, token_rewards
from tercet.algorithms.losses import policy_loss, value_loss
from tercet.algorithms.masked import length_mask, whitened

LENGTHS, SEEDS, SHARES = st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 999), st.floats(0, 1)


def ragged(lengths, seed, count):
    """A mask, and random tensors with NaN in the padding."""
    mask, rng = length_mask(torch.tensor(lengths), max(lengths) + 1), torch.Generator().manual_seed(seed)
    return mask, *(torch.randn(mask.shape, generator=rng).double().masked_fill(~mask, math.nan) for _ in range(count))


def test_the_score_sits_on_the_last_action_and_gae_matches_a_hand_calculation():
    mask = length_mask(torch.tensor([3, 1]), 3)
    rewards = token_rewards(torch.tensor([2.0, -1.0]), torch.tensor([[0.1, 0.2, 0.3], [0.5, 9, 9]]), mask)
    torch.testing.assert_close(rewards, torch.tensor([[-0.1, -0.2, 1.7], [-1.5, 0, 0]]))
    # The deltas are -0.1 + 0.9 - 0.5, -0.2 + 1.35 - 1 and 1.7 - 1.5, and each step back multiplies by 0.45.
    advantages = gae(rewards, torch.tensor([[0.5, 1.0, 1.5], [0.25, 9, 9]]), mask, gamma=0.9, lam=0.5)
    torch.testing.assert_close(advantages, torch.tensor([[0.408, 0.24, 0.2], [-1.75, 0, 0]]))


@given(LENGTHS, SEEDS, SHARES, SHARES)
def test_gae_matches_its_recursion(lengths, seed, gamma, lam):
    mask, rewards, values = ragged(lengths, seed, 2)
    expected = torch.zeros_like(rewards)
    for i, length in enumerate(lengths):
        advantage = next_value = 0.0
        for t in reversed(range(length)):
            expected[i, t] = advantage = rewards[i, t] + gamma * next_value - values[i, t] + gamma * lam * advantage
            next_value = values[i, t]
    torch.testing.assert_close(gae(rewards, values, mask, gamma, lam), expected)


@given(LENGTHS, SEEDS)
def test_whitening_ignores_the_padding(lengths, seed):
    mask, x = ragged([*lengths, 2], seed, 1)
    out = whitened(x, mask)
    torch.testing.assert_close(out[mask], (x[mask] - x[mask].mean()) / x[mask].std(), atol=1e-4, rtol=1e-4)
    assert not out[~mask].any()


def assert_same_with_gradient(ours, expected, variable):
    torch.testing.assert_close(ours.sum(), expected)
    torch.testing.assert_close(*(torch.autograd.grad(total, variable)[0] for total in (ours.sum(), expected)))


@given(LENGTHS, SEEDS)
def test_the_policy_loss_matches_its_formula(lengths, seed):
    mask, logprobs, old, advantages = ragged(lengths, seed, 3)
    logprobs.requires_grad_()
    expected = 0 * logprobs[mask].sum()
    for new, before, advantage in zip(logprobs[mask], old[mask], advantages[mask], strict=True):
        ratio = (new - before).exp()
        loss = max(-advantage * ratio, -advantage * min(max(ratio, 0.8), 1.28))
        expected = expected + (min(loss, -3 * advantage) if advantage < 0 else loss)
    assert_same_with_gradient(policy_loss(logprobs, old, advantages, mask, 0.2, 0.28, 3.0)[0], expected, logprobs)


@given(LENGTHS, SEEDS)
def test_the_value_loss_matches_its_formula(lengths, seed):
    mask, values, old, returns = ragged(lengths, seed, 3)
    values.requires_grad_()
    expected = 0 * values[mask].sum()
    for value, before, target in zip(values[mask], old[mask], returns[mask], strict=True):
        clipped = min(max(value, before - 0.2), before + 0.2)
        expected = expected + 0.5 * max((value - target) ** 2, (clipped - target) ** 2)
    assert_same_with_gradient(value_loss(values, old, returns, mask, 0.2), expected, values)


def test_an_extreme_ratio_stays_finite():
    ones = torch.ones(1, 1)
    logprobs = (0 * ones).requires_grad_()
    loss, _ = policy_loss(logprobs, -500 * ones, -ones, ones.bool(), 0.2, 0.2, 3.0)
    assert loss.item() == pytest.approx(3.0)
    assert torch.autograd.grad(loss.sum(), logprobs)[0].item() == 0
