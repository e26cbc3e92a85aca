"""Step 3 on real engines: the ratio, the KL, the rollouts and the experience."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from deepspeed import DeepSpeedEngine, DeepSpeedHybridEngine
from deepspeed.ops.transformer.inference.op_binding.workspace import WorkspaceOp
from safetensors.torch import save_file

from tercet.data.layouts import Example
from tercet.data.tokens import Encoder
from tercet.stages.common.passes import infer
from tercet.stages.rlhf.experience import make_experience
from tercet.stages.rlhf.loop import iterate
from tercet.stages.rlhf.reward_model import RewardModel
from tercet.stages.rlhf.update import learn
from tercet.tools import reviews

BACKENDS = ["fast", "deepspeed"]
KL = 0.5


def standardised(roles, rollout):
    model = roles.rewards.model
    return (model.score(rollout.examples) - model.mean) / model.std


def edited_copy(folder, target, file=None, **changes):
    shutil.copytree(folder, target)
    if file:
        (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return target


@pytest.mark.parametrize("backend", BACKENDS)
def test_ppo_raises_held_out_reward_and_an_independent_score(backend, flags, tmp_path):
    settings = {"max_steps": 20, "ppo_epochs": 2, "generation_batches": 4, "rollout_backend": backend}
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", reviews.prompts(reviews.THINGS)[::2])
    first, *_, last = tiny.run("rlhf", **flags["rlhf"] | settings, eval_data_path=held_out)
    spread = json.loads((tmp_path / "out" / "tercet.json").read_text())["reward_std"]
    assert last["eval/reward"] - first["eval/reward"] > 0.5 * spread
    samples = tiny.read_rows(tmp_path / "out" / "samples.jsonl")
    warm = [
        sum(any(word in row["answer"] for word in reviews.WORDS[reviews.WARM]) for row in samples if row["step"] == n)
        for n in (0, 20)
    ]
    assert warm[1] >= warm[0] + 20  # of 80


@pytest.mark.parametrize("backend", BACKENDS)
def test_before_the_first_update_the_ratio_is_1_and_the_kl_is_0(backend, flags, tmp_path):
    actor = tiny.save_model(tmp_path / "gpt2", "gpt2")
    assert transformers.AutoConfig.from_pretrained(actor).resid_pdrop == 0.1
    settings = {"actor_model_name_or_path": actor, "actor_learning_rate": 0, "temperature": 0.7, "ppo_epochs": 2}
    for step in tiny.run("rlhf", **flags["rlhf"] | settings, rollout_backend=backend)[1:]:
        assert abs(step["kl/sequence"]) < 1e-4
        assert step["ppo/first_ratio_gap"] < 1e-5
        assert step["ppo/clip_fraction"] == 0
        assert step["rollout/logprob_gap"] < 1e-5 if backend == "fast" else "rollout/logprob_gap" not in step


@pytest.mark.parametrize(("stage", "recompute"), [(0, "true"), (0, "auto"), (1, "true"), (2, "true")])
def test_the_sampler_follows_the_updated_weights(stage, recompute, flags):
    settings = {"max_steps": 4, "actor_zero_stage": stage, "recompute_old_log_prob": recompute, "top_k": 20}
    steps = tiny.run("rlhf", **flags["rlhf"] | settings)[1:]
    assert abs(steps[-1]["kl/sequence"]) > 0.01
    assert all(0 < step["rollout/logprob_gap"] < 1e-5 for step in steps)


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_stop_tokens_of_the_generation_config_count(backend, world, flags, tmp_path):
    comma = tiny.make_tokenizer().convert_tokens_to_ids(",")
    greedy = {"do_sample": False, "top_k": 2, "repetition_penalty": 9.0, "min_new_tokens": 20, "num_beams": 2}
    rollouts = []
    for name, changes in (("plain", {}), ("greedy", greedy), ("stops", {"eos_token_id": [tiny.EOS, comma]})):
        actor = edited_copy(world.sft, tmp_path / name, "generation_config.json", **changes)
        settings = flags["rlhf"] | {"actor_model_name_or_path": actor, "rollout_backend": backend}
        with tiny.ppo(**settings) as (roles, questions):
            assert isinstance(roles.actor.engine, DeepSpeedHybridEngine)
            rollouts.append(roles.actor.answer([questions[0]] * 24, [0]))
        tiny.run("rlhf", **settings | {"max_steps": 1, "output_dir": tmp_path / f"{name}_out"})
    plain, greedy, stopped = ([example.chosen for example in rollout.examples] for rollout in rollouts)
    assert plain == greedy
    assert len(set(plain)) > 12
    assert stopped == [answer.partition(",")[0] for answer in plain]
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "stops_out/actor").eos_token_id == [0, comma]


def test_both_backends_give_the_same_answers_at_any_budget(flags):
    answers = []
    for backend, budget in (("fast", 999), ("deepspeed", 999), ("deepspeed", 40)):
        settings = {"rollout_backend": backend, "max_tokens_per_micro_batch": budget, "temperature": 1.3, "top_p": 0.9}
        with tiny.ppo(**flags["rlhf"], **settings) as (roles, questions):
            answers.append([row[0].ids.tolist() for row in roles.actor.answer(questions[::8], [0]).rows])
    assert answers[0] == answers[1] == answers[2]


def test_the_actor_starts_without_deepspeeds_inference_kernels(flags, monkeypatch):
    """On a GPU, loading them needs a CUDA compiler and minutes."""
    monkeypatch.setattr(WorkspaceOp, "__init__", lambda *_: pytest.fail("the kernels were loaded"))
    assert tiny.run("rlhf", **flags["rlhf"])[-1]["actor/grad_norm"] > 0


@pytest.mark.parametrize("settings", [{"ppo_epochs": 2}, {"generation_batches": 2}])
def test_later_updates_clip_against_logprobs_that_stay_fixed(settings, flags):
    with tiny.ppo(**flags["rlhf"] | settings | {"actor_learning_rate": 1e-2}) as (roles, questions):
        metrics = {}
        experience = make_experience(
            roles, roles.actor.answer(questions[: roles.config.rollout_size(1)], [0]), KL, metrics
        )
        before = copy.deepcopy(experience)
        learn(roles, experience, KL, [0], metrics)
    assert roles.actor.engine.global_steps == roles.critic.engine.global_steps == 2
    assert metrics["ppo/first_ratio_gap"] < 1e-5
    assert metrics["ppo/clip_fraction"] > 0.01
    for name in ("old_logprobs", "values", "returns", "advantages"):
        assert getattr(experience, name).equal(getattr(before, name))
        assert not getattr(experience, name)[~experience.rollout.mask].any()


def first_gradient(**settings):
    """The actor's gradient in its first update, the forward passes that it took, and the step's metrics."""
    with tiny.ppo(**settings) as (roles, questions):
        engine, passes, gradients = roles.actor.engine, [], []
        engine.module.register_forward_hook(lambda *_: passes.append(1))
        engine.optimizer.register_step_pre_hook(
            lambda *_: gradients.append(torch.cat([p.grad.flatten() for p in engine.module.parameters()]))
        )
        metrics = iterate(roles, questions[: roles.config.rollout_size(1)], KL, 1)
    return gradients[0], len(passes), metrics


def test_the_shortcut_gives_the_same_gradient_with_one_pass_fewer(flags):
    (expected, passes, recomputed), *shortcuts = (
        first_gradient(**flags["rlhf"], recompute_old_log_prob=choice) for choice in ("true", "auto", "false")
    )
    assert (passes, recomputed["perf/old_logprob_seconds"] > 0) == (2, True)
    for gradient, passes, metrics in shortcuts:
        assert (gradient - expected).norm() < 1e-4 * expected.norm()
        assert (passes, metrics["perf/old_logprob_seconds"]) == (1, 0)


def test_the_critics_only_update_supplies_the_values_of_a_separate_pass(flags):
    results = []
    for epochs in (1, 2):
        with tiny.ppo(**flags["rlhf"], ppo_epochs=epochs, max_tokens_per_micro_batch=100) as (roles, questions):
            passes, metrics = [], {}
            roles.critic.engine.module.register_forward_hook(lambda *_, passes=passes: passes.append(1))
            experience = make_experience(roles, roles.actor.answer(questions[:16], [0]), KL, metrics)
            if epochs == 2:
                metrics |= roles.critic.update(
                    experience.rollout, list(range(16)), experience.values, experience.returns
                )
        results.append(
            (experience.advantages, metrics["critic/loss"], metrics["critic/grad_norm"], len(passes) / epochs)
        )
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_without_the_pass_several_minibatches_clip_against_the_samplers_logprobs(flags):
    settings = {"generation_batches": 4, "actor_learning_rate": 1e-2, "recompute_old_log_prob": "false"}
    _, passes, metrics = first_gradient(**flags["rlhf"] | settings)
    assert passes == 4
    assert metrics["ppo/clip_fraction"] > 0.01
    assert metrics["ppo/first_ratio_gap"] == metrics["rollout/logprob_gap"] > 0


def test_an_update_holds_one_rollout_and_each_epoch_reshuffles_it(flags):
    settings = {"per_device_generation_batch_size": 7, "per_device_training_batch_size": 3, "ppo_epochs": 2}
    with tiny.ppo(**flags["rlhf"] | settings) as (roles, questions):
        seen = []
        roles.critic.engine.module.register_forward_pre_hook(
            lambda _, args: seen.append([tuple(ids.tolist()) for ids in args[0].tokens.split(args[0].lengths)])
        )
        for step in (1, 2):
            experience = make_experience(roles, roles.actor.answer(questions[:7], [step]), KL, {})
            seen.clear()
            learn(roles, experience, KL, [step], {})
            assert [len(minibatch) for minibatch in seen] == [3, 3, 1] * 2
            epochs = [[row for minibatch in epoch for row in minibatch] for epoch in (seen[:3], seen[3:])]
            assert epochs[0] != epochs[1]
            assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(tuple(r[0].ids) for r in experience.rollout.rows)


def test_nan_in_the_padding_changes_nothing(flags):
    results = []
    for filler in (0.0, torch.nan):
        with tiny.ppo(**flags["rlhf"], ppo_epochs=2) as (roles, questions):
            experience = make_experience(roles, roles.actor.answer(questions[:16], [0]), KL, {})
            assert not experience.rollout.mask.all()
            for name in ("old_logprobs", "values", "returns", "advantages"):
                getattr(experience, name).masked_fill_(~experience.rollout.mask, filler)
            experience.rollout.sampler_logprobs.masked_fill_(~experience.rollout.mask, filler)
            learn(roles, experience, KL, [0], metrics := {})
        results.append({name: value for name, value in metrics.items() if not name.startswith("perf/")})
    assert results[0] == results[1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_answer_of_eos_alone_is_scored_and_trained_on(backend, flags, tmp_path):
    rows = [{"prompt": f"Say {n}", "chosen": "<eos>"} for n in range(64)]
    silent = {"data_path": tiny.write_rows(tmp_path / "silent.jsonl", rows), "output_dir": tmp_path / "silent"}
    tiny.run("sft", **flags["sft"] | silent | {"max_steps": 40, "learning_rate": 1e-2})
    settings = {"actor_model_name_or_path": tmp_path / "silent", "data_path": silent["data_path"], "top_k": 1}
    with tiny.ppo(**flags["rlhf"] | settings, rollout_backend=backend) as (roles, questions):
        metrics = iterate(roles, questions[:16], KL, 1)
        scores = roles.rewards.model.score([replace(question.example, chosen="") for question in questions[:16]])
    assert (metrics["rollout/answer_length"], metrics["rollout/finished_share"]) == (1, 1)
    assert metrics["reward/mean"] == scores.mean()
    assert metrics["actor/grad_norm"] > 0


def test_the_missing_eos_penalty_hits_exactly_the_answers_cut_by_the_limit(flags):
    settings = {"max_answer_seq_len": 13, "missing_eos_penalty": 5, "gae_lambda": 1, "ppo_epochs": 2}
    with tiny.ppo(**flags["rlhf"] | settings) as (roles, questions):
        rollout = roles.actor.answer(questions[:96], [0])
        returns = make_experience(roles, rollout, KL, {}).returns[:, 0]
        scores = standardised(roles, rollout)
    ended = torch.tensor([row[0].ids[-1] == tiny.EOS for row in rollout.rows])
    at_limit = rollout.mask.sum(1) == 13
    assert (at_limit & ended).any()
    assert (at_limit & ~ended).any()
    torch.testing.assert_close(returns, scores - 5 * ~ended, atol=1e-4, rtol=0)


def test_the_kl_term_is_charged_against_a_reference_that_stays(world, flags):
    with tiny.ppo(**flags["rlhf"], ppo_epochs=2, gae_lambda=1, temperature=0.8) as (roles, questions):
        iterate(roles, questions[:16], KL, 1)
        rollout = roles.actor.answer(questions[:4], [0])
        returns = make_experience(roles, rollout, KL, {}).returns[:, 0]
        scores = standardised(roles, rollout)
    stock = tiny.stock_model(world.sft, like=roles.reference.model)
    reference = torch.stack([tiny.stock_logprobs(stock, s.ids, 0.8)[s.reads].sum() for (s,) in rollout.rows])
    kl = rollout.sampler_logprobs.sum(1) - reference.detach()
    assert kl.abs().max() > 0.01
    torch.testing.assert_close(returns, scores - KL * kl, atol=1e-4, rtol=0)


def test_steps_2_and_3_give_the_same_text_the_same_score(world, flags):
    with tiny.ppo(**flags["rlhf"] | {"max_answer_seq_len": 13}) as (roles, questions):
        examples = [*roles.actor.answer(questions[:12], [0]).examples, Example("Hi", ""), Example("Hi", "<eos> é")]
        together = roles.rewards.model.score(examples)
        alone = torch.cat([roles.rewards.model.score([example]) for example in examples])
        pairs = [Encoder(roles.actor.template, 128).pair(replace(example, rejected="No.")) for example in examples]
        in_step_2 = infer(roles.rewards.model.model, pairs, 50)[0::2]
    tokenizer = transformers.AutoTokenizer.from_pretrained(world.reward)
    conversations = [[*example.turns, {"role": "assistant", "content": example.chosen}] for example in examples]
    inputs = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(world.reward)(**inputs).logits[:, 0]
    for scores in (alone, in_step_2, plain):
        torch.testing.assert_close(scores, together, atol=1e-4, rtol=0)


def test_the_reward_models_scale_does_not_change_the_update(world, flags, tmp_path):
    scaled, weights = edited_copy(world.reward, tmp_path / "scaled"), tiny.weights(world.reward)
    save_file(weights | {"score.weight": 50 * weights["score.weight"]}, scaled / "model.safetensors")
    settings = flags["rlhf"] | {"reward_model_name_or_path": scaled, "output_dir": tmp_path / "other"}
    plain, large = tiny.run("rlhf", **flags["rlhf"])[2], tiny.run("rlhf", **settings)[2]
    assert large["reward/mean"] == pytest.approx(50 * plain["reward/mean"], rel=1e-3)
    for name in ("actor/grad_norm", "critic/loss", "critic/grad_norm"):
        assert large[name] == pytest.approx(plain[name], rel=1e-3)


@pytest.mark.parametrize(("answers", "expected"), [(64, 32), (1600, 100), (10**6, 512)])
def test_a_longer_run_standardises_on_more_answers(answers, expected, flags, monkeypatch):
    def stop(_, examples):
        raise StopIteration(len(examples))

    monkeypatch.setattr(RewardModel, "calibrate", stop)
    with pytest.raises(StopIteration) as stopped:
        tiny.run("rlhf", **flags["rlhf"] | tiny.batch("rlhf", 8) | {"max_steps": answers // 8})
    assert stopped.value.value == expected


def test_one_rank_does_not_copy_its_gradients_to_sum_them(flags, monkeypatch):
    monkeypatch.setattr(DeepSpeedEngine, "allreduce_bucket", lambda *_, **__: pytest.fail("copied"))
    assert tiny.run("rlhf", **flags["rlhf"])[-1]["actor/grad_norm"] > 0


def test_a_reward_model_with_another_vocabulary_leaves_the_critic_to_the_actor(flags, tmp_path, capsys):
    other = tiny.save_model(tmp_path / "other")
    tokenizer = tiny.make_tokenizer().train_new_from_iterator(["other words entirely"], 270)
    tokenizer.save_pretrained(other)
    tiny.run("reward", **flags["reward"] | {"model_name_or_path": other, "output_dir": tmp_path / "reward"})
    settings = flags["rlhf"] | {"reward_model_name_or_path": tmp_path / "reward", "max_steps": 10}
    steps = tiny.run("rlhf", **settings)
    assert ["actor/loss" in step for step in steps[1:3]] == [False, True]  # a tenth of the run warms the critic up
    with pytest.raises(SystemExit, match="2"):
        tiny.run("rlhf", **settings, critic_model_name_or_path=tmp_path / "reward")
    assert "another vocabulary" in capsys.readouterr().err


def test_with_no_kl_term_there_is_no_reference(flags, capsys):
    last = tiny.run("rlhf", **flags["rlhf"], kl_coef=0, rollout_backend="deepspeed")[-1]
    assert "reference" not in capsys.readouterr().out.replace(str(flags["rlhf"]["output_dir"]), "")
    assert not {"kl/sequence", "eval/kl"} & last.keys()
    assert last["perf/old_logprob_seconds"] == 0
