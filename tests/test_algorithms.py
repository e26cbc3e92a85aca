"""The mathematics, against hand calculations and against plain loops written from the formulas."""

import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tercet.algorithms import advantages, losses
from tercet.algorithms.kl import ESTIMATORS, adapted_coef
from tercet.algorithms.masked import length_mask
from tercet.algorithms.preference import pair_metrics
from tercet.algorithms.weights import AGGREGATIONS, importance_weights

LENGTHS, SEEDS, SHARES = st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 999), st.floats(0, 1)
LOW, HIGH, DUAL, BETA = 0.2, 0.28, 3.0, 0.1
SETTINGS = losses.Settings(LOW, HIGH, DUAL, 0.25, 0.1, 2.0, BETA)


def ragged(lengths, seed, count):
    """A mask, and random tensors with NaN in the padding."""
    mask, rng = length_mask(torch.tensor(lengths), max(lengths) + 1), torch.Generator().manual_seed(seed)
    return mask, *(torch.randn(mask.shape, generator=rng).double().masked_fill(~mask, math.nan) for _ in range(count))


def assert_same_with_gradient(ours, expected, variable):
    """Token by token, and in the gradient of a sum in which each token has another weight."""
    torch.testing.assert_close(ours, expected)
    weights = torch.linspace(1, 2, len(ours), dtype=ours.dtype)
    torch.testing.assert_close(*(torch.autograd.grad(x @ weights, variable)[0] for x in (ours, expected)))


def clip(ratio):
    return ratio.clamp(1 - LOW, 1 + HIGH)


def surrogate(a, ratio):
    return max(-a * ratio, -a * clip(ratio))


def slow_loss(name, new, old, advantage, marked):
    """One sequence's losses."""
    d = [x - y for x, y in zip(new, old, strict=True)]
    for t, a in enumerate(advantage):
        r = d[t].exp()
        if name == "vanilla":
            yield min(surrogate(a, r), -DUAL * a + 0 * r) if a < 0 else surrogate(a, r)
        elif name == "gspo":
            yield surrogate(a, ((sum(d) / len(d)).detach() + new[t] - new[t].detach()).exp())
        elif name == "gpg":
            yield -a * new[t]
        elif name == "clip_cov":
            yield 0 * r if marked[t] else surrogate(a, r)
        elif name == "kl_cov":
            yield -a * r + (BETA * d[t].abs() if marked[t] else 0)
        elif name == "geo_mean":
            pairs = zip(d, advantage, strict=True)
            limited = [x.clamp(max=HIGH) if b > 0 else x.clamp(min=-LOW) if b < 0 else 0 * x for x, b in pairs]
            yield -advantage.mean() * (sum(limited) / len(d)).exp()
        elif name == "cispo":
            yield -clip(r).detach() * a * new[t]


def loss_inputs(lengths, seed):
    mask, new, old, advantage, noise = ragged(lengths, seed, 4)
    advantage = advantage.masked_fill(noise < -1.2, 0)
    return losses.Inputs(new.requires_grad_(), old, advantage, mask, noise > 0.5, SETTINGS)


@pytest.mark.parametrize("name", ["vanilla", "gspo", "gpg", "clip_cov", "kl_cov", "geo_mean", "cispo"])
@given(LENGTHS, SEEDS)
def test_a_loss_matches_its_formula(name, lengths, seed):
    x = loss_inputs(lengths, seed)
    columns = x.logprobs, x.old_logprobs, x.advantages, x.marked
    expected = [term for i, n in enumerate(lengths) for term in slow_loss(name, *(c[i, :n] for c in columns))]
    loss, _ = losses.LOSSES[name](x)
    assert not loss[~x.mask].any()
    assert_same_with_gradient(loss[x.mask], torch.stack(expected), x.logprobs)


@pytest.mark.parametrize("name", losses.LOSSES)
@given(LENGTHS, SEEDS)
def test_importance_weights_scale_the_gradient_of_every_loss(name, lengths, seed):
    x = loss_inputs(lengths, seed)

    def gradient(weight):
        weights = None if weight is None else torch.full_like(x.advantages, weight).masked_fill(~x.mask, math.nan)
        return torch.autograd.grad(losses.LOSSES[name](x, weights)[0].sum(), x.logprobs)[0]

    for weight in (1.0, 0.5, 0.0):
        torch.testing.assert_close(gradient(weight), weight * gradient(None))


def test_geo_mean_takes_the_geometric_mean_of_the_weights():
    x = loss_inputs([2], 0)
    weighted, plain = (losses.LOSSES["geo_mean"](x, w)[0] for w in (torch.tensor([[0.25, 1.0, 7.0]]), None))
    torch.testing.assert_close(weighted, 0.5 * plain)


def test_an_extreme_ratio_stays_finite():
    ones = torch.ones(1, 1)
    x = losses.Inputs((0 * ones).requires_grad_(), -500 * ones, -ones, ones.bool(), ~ones.bool(), SETTINGS)
    for loss in losses.LOSSES.values():
        value = loss(x)[0].sum()
        assert (value + torch.autograd.grad(value, x.logprobs)[0]).isfinite()


@given(LENGTHS, SEEDS)
def test_the_selectors_mark_by_covariance(lengths, seed):
    mask, logprobs, advantage = ragged([*lengths, 9], seed, 2)
    a, b = advantage[mask].tolist(), logprobs[mask].tolist()
    covariances = [(x - statistics.fmean(a)) * (y - statistics.fmean(b)) for x, y in zip(a, b, strict=True)]

    def marked(name):
        marks = losses.mark(losses.LOSSES[name].selector, logprobs, advantage, mask, SETTINGS, seed)
        assert not marks[~mask].any()
        return sorted(c for c, is_marked in zip(covariances, marks[mask], strict=True) if is_marked)

    count, band = len(a) // 4, {c for c in covariances if 0.1 < c < 2}
    assert marked("kl_cov") == sorted(covariances)[-count:]
    assert len(marked("clip_cov")) == min(count, len(band))
    assert marked("clip_cov") == marked("clip_cov")
    assert set(marked("clip_cov")) <= band


@given(LENGTHS, SEEDS)
def test_the_value_loss_matches_its_formula(lengths, seed):
    mask, values, old, returns = ragged(lengths, seed, 3)
    values.requires_grad_()
    expected = []
    for value, before, target in zip(values[mask], old[mask], returns[mask], strict=True):
        clipped = min(max(value, before - 0.2), before + 0.2)
        expected.append(0.5 * max((value - target) ** 2, (clipped - target) ** 2) + 0 * value)
    assert_same_with_gradient(losses.value_loss(values, old, returns, mask, 0.2)[mask], torch.stack(expected), values)


@given(LENGTHS, SEEDS)
def test_the_aggregations_match_their_formulas(lengths, seed):
    mask, x = ragged(lengths, seed, 1)
    x = x.nan_to_num(9).requires_grad_()
    for name, aggregate in AGGREGATIONS.items():
        sums, count = [sum(x[i, :n]) for i, n in enumerate(lengths)], len(lengths)
        expected = {
            "token-mean": sum(sums) / sum(lengths),
            "seq-mean-token-sum": sum(sums) / count,
            "seq-mean-token-mean": sum(total / n for total, n in zip(sums, lengths, strict=True)) / count,
            "seq-mean-token-sum-norm": sum(sums) / (count * 12),
        }[name]
        assert_same_with_gradient((aggregate(mask.double(), 12) * x).sum()[None], expected[None], x)


@given(LENGTHS, SEEDS)
def test_importance_weights_match_their_formulas(lengths, seed):
    mask, old, sampler = ragged(lengths, seed, 2)
    gaps = [(old - sampler)[i, :n].tolist() for i, n in enumerate(lengths)]
    ratios, whole = [math.exp(u) for row in gaps for u in row], [math.exp(sum(row)) for row in gaps for _ in row]
    for mode, raw, expected in [
        ("token", ratios, [min(r, 2) for r in ratios]),
        ("sequence", whole, [min(r, 2) for r in whole]),
        ("mask", ratios, [r if 0.5 <= r <= 2 else 0 for r in ratios]),
    ]:
        weights, truncated = importance_weights(old.requires_grad_(), sampler, mask, mode, 0.5, 2.0)
        assert not weights.requires_grad
        assert weights[mask].tolist() == pytest.approx(expected)
        assert truncated[mask].tolist() == [r != w for r, w in zip(raw, expected, strict=True)]
        assert not weights[~mask].any()


@given(LENGTHS, SEEDS)
def test_the_kl_estimators_match_their_formulas(lengths, seed):
    mask, x = ragged(lengths, seed, 1)
    x = x[mask].requires_grad_()
    for name, slow in {"k1": lambda v: v, "k2": lambda v: v * v / 2, "k3": lambda v: (-v).exp() + v - 1}.items():
        assert_same_with_gradient(ESTIMATORS[name](x), torch.stack([slow(v) for v in x]), x)


def test_the_adaptive_price_moves_toward_the_target():
    prices = [adapted_coef(0.1, kl, 6.0, 500, 10_000) for kl in (60.0, 6.6, 0.0)]
    assert prices == pytest.approx([0.101, 0.1005, 0.099])


def test_the_score_sits_on_the_last_action_and_gae_matches_a_hand_calculation():
    mask, values = length_mask(torch.tensor([3, 1]), 3), torch.tensor([[0.5, 1.0, 1.5], [0.25, 9, 9]])
    penalties = torch.tensor([[0.1, 0.2, 0.3], [0.5, 9, 9]])
    x = advantages.Inputs(torch.tensor([2.0, -1.0]), penalties, mask, 1, 0.9, 0.5, values)
    torch.testing.assert_close(x.rewards, torch.tensor([[-0.1, -0.2, 1.7], [-1.5, 0, 0]]))
    # The deltas are -0.1 + 0.9 - 0.5, -0.2 + 1.35 - 1 and 1.7 - 1.5, and each step back multiplies by 0.45.
    torch.testing.assert_close(advantages.gae(x), torch.tensor([[0.408, 0.24, 0.2], [-1.75, 0, 0]]))
    torch.testing.assert_close(advantages.returns(x), torch.tensor([[0.908, 1.24, 1.7], [-1.5, 0, 0]]))


def slow_advantage(name, x):
    out, scores = [], x.scores.tolist()
    for i, n in enumerate(x.mask.sum(1).tolist()):
        group = scores[i // x.group * x.group :][: x.group]
        centred = scores[i] - statistics.fmean(group)
        if name == "grpo":
            out += [centred / (statistics.stdev(group) + 1e-6)] * n
        elif name == "dr_grpo":
            out += [centred] * n
        elif name == "rloo":
            out += [scores[i] - (sum(group) - scores[i]) / (x.group - 1)] * n
        else:
            rewards = [-penalty for penalty in x.penalties[i, :n].tolist()]
            rewards[-1] += centred if name == "reinforce_pp" and x.group > 1 else scores[i]
            values, lam = ([*x.values[i, :n].tolist(), 0], x.gae_lambda) if name == "gae" else ([0] * (n + 1), 1)
            deltas = [rewards[t] + x.gamma * values[t + 1] - values[t] for t in range(n)]
            out += [sum((x.gamma * lam) ** (k - t) * deltas[k] for k in range(t, n)) for t in range(n)]
    if name in ("gae", "reinforce_pp"):
        return [(a - statistics.fmean(out)) / math.sqrt(statistics.variance(out) + 1e-8) for a in out]
    return out


@pytest.mark.parametrize("name", ["gae", "grpo", "dr_grpo", "rloo", "reinforce_pp"])
@given(st.lists(st.integers(1, 9), min_size=6, max_size=6), st.sampled_from([1, 2, 3]), SEEDS, SHARES, SHARES)
def test_an_advantage_matches_its_formula(name, lengths, group, seed, gamma, lam):
    entry, (mask, penalties, values, scores) = advantages.ADVANTAGES[name], ragged(lengths, seed, 3)
    x = advantages.Inputs(scores[:, 0], penalties, mask, max(group, 1 + entry.needs_groups), gamma, lam, values)
    assert entry.function(x)[mask].tolist() == pytest.approx(slow_advantage(name, x), abs=1e-7)
    assert not entry.function(x)[~mask].any()


@given(st.floats(-1e3, 1e3), st.integers(2, 7))
def test_a_group_of_equal_scores_has_no_advantage(score, group):
    mask = torch.ones(group, 2, dtype=torch.bool)
    assert not advantages.grpo(advantages.Inputs(torch.full([group], score), 0 * mask, mask, group, 1, 1)).any()


@given(SEEDS)
def test_the_pair_loss_matches_its_formula(seed):
    scores = ragged([6], seed, 1)[1][0, :6].requires_grad_()
    expected = sum(torch.log(1 + (b - a + 0.3).exp()) + 0.1 * (a + b) ** 2 for a, b in scores.view(3, 2)) / 5
    assert_same_with_gradient(pair_metrics(scores, 5, 0.3, 0.1)["loss"][None], expected[None], scores)
