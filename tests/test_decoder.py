"""Tercet's decoder and its sampler."""

import pytest
import tiny
import torch

from tercet.rollout.decoder import Decoder
from tercet.rollout.sampling import Sampling, sample

# Enough of the vocabulary stops an answer for the lengths to be uneven.
STOPS = list(range(0, tiny.VOCABULARY, 12))


def generate(policy, prompts, sampling, slots, fixed_shapes=False, budget=24, keys=None):
    decoder = Decoder(policy, sampling, slots, max(map(len, prompts)), budget)
    decoder.fixed_shapes = fixed_shapes
    return decoder.generate(prompts, keys or [n << 32 for n in range(len(prompts))])


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_logprobs_match_the_stock_forward_pass(kind, tmp_path):
    policy = tiny.packed_policy(tiny.save_model(tmp_path, kind), temperature=0.7)
    stock, prompts = tiny.stock_model(tmp_path, like=policy.model), tiny.random_ids([1, 17, 5, 9, 3, 12, 2])
    answers = generate(policy, prompts, Sampling(14, STOPS, top_k=100, top_p=0.95), slots=3)
    assert len(set(answers.lengths.tolist())) > 2
    for prompt, tokens, logprobs, n in zip(prompts, answers.tokens, answers.logprobs, answers.lengths, strict=True):
        expected = tiny.stock_logprobs(stock, [*prompt, *tokens[:n].tolist()], 0.7)[len(prompt) - 1 :]
        torch.testing.assert_close(logprobs[:n], expected, atol=1e-4, rtol=0)
        assert not logprobs[n:].any()
        assert not set(tokens[: n - 1].tolist()) & set(STOPS)
        assert n == 14 or tokens[n - 1] in STOPS


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize(("slots", "fixed_shapes"), [(1, False), (4, False), (4, True), (12, True)])
def test_an_answer_does_not_depend_on_its_place_in_the_cache(kind, slots, fixed_shapes, tmp_path):
    policy = tiny.packed_policy(tiny.save_model(tmp_path, kind))
    # The longest prompt and its answer fill the context, and each prompt has two answers.
    prompts = [ids for ids in tiny.random_ids([4, 88, 1, 7, 20, 3]) for _ in range(2)]
    expected = generate(policy, prompts, Sampling(40, STOPS[::2]), slots=12, budget=1000)
    answers = generate(policy, prompts, Sampling(40, STOPS[::2]), slots, fixed_shapes)
    assert answers.tokens.equal(expected.tokens)
    assert answers.lengths.equal(expected.lengths)
    torch.testing.assert_close(answers.logprobs, expected.logprobs, atol=1e-4, rtol=0)
    assert not answers.tokens[0].equal(answers.tokens[1])


def test_a_prompt_with_several_answers_is_prefilled_once(tmp_path):
    policy, sizes = tiny.packed_policy(tiny.save_model(tmp_path)), []
    policy.model.model.norm.register_forward_hook(lambda _, __, out: sizes.append(out.shape[1]))
    generate(policy, tiny.random_ids([9]) * 4, Sampling(2, []), slots=4)
    assert sizes == [9, 4]


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(0, 1.0, 7), (3, 1.0, 3), (0, 0.8, 4), (3, 0.7, 2), (0, 1e-6, 1), (99, 1.0, 7)]
)
def test_samples_follow_the_distribution(top_k, top_p, kept):
    probs, draws = torch.tensor([0.06, 0.3, 0.04, 0.2, 0.02, 0.13, 0.25]), 100_000
    expected = probs * (probs >= probs.topk(kept).values[-1])
    expected *= draws / expected.sum()
    tokens = sample(probs.log().expand(draws, -1), torch.arange(draws), Sampling(1, [], top_k, top_p))
    assert ((tokens.bincount(minlength=7) - expected).abs() <= 4 * expected.sqrt()).all()


def test_neighbouring_keys_draw_independently():
    """A row's keys count up with its position."""
    tokens = sample(torch.zeros(80_001, 4), torch.arange(80_001), Sampling(1, []))
    assert ((4 * tokens[:-1] + tokens[1:]).bincount() - 5000).abs().max() < 4 * 5000**0.5
