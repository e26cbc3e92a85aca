"""PPO: answer prompts, freeze the answers as experience, learn from it, and again."""

import math

from tercet.algorithms.kl import adapted_coef
from tercet.config.rlhf import RlhfConfig
from tercet.data.packing import token_count
from tercet.data.tokens import Encoder, Question
from tercet.runtime import ranks
from tercet.runtime.log import Metrics, say, timed
from tercet.stages.common.prepare import prepare
from tercet.stages.common.progress import remaining_steps
from tercet.stages.common.run import Run
from tercet.stages.rlhf.evaluation import evaluate, keep_best
from tercet.stages.rlhf.experience import make_experience
from tercet.stages.rlhf.inputs import open_inputs
from tercet.stages.rlhf.roles import Roles, Stream, plan_roles, save_roles, start_roles
from tercet.stages.rlhf.update import learn


def run(config: RlhfConfig) -> None:
    ranks.start()  # first, since a reward function may put a model on the current GPU as it is imported
    inputs = open_inputs(config)
    run = prepare(config.fitted_to(inputs.context), inputs.roles(config))
    config, values = run.config, run.start.values
    questions, held_out = run.encode(Encoder.question, config.max_prompt_seq_len, "--max_prompt_seq_len")
    inputs.check_rows(questions, held_out)
    prompts, rollouts = plan_rollouts(run, len(questions))
    plan_roles(run, inputs, rollouts)

    with run.started(rollouts) as log:
        roles, kl_coef = start_roles(run, inputs, questions, rollouts), values.get("kl_coef", config.first_kl_coef)
        if not run.start.step:
            log.scalars(0, evaluate(roles, held_out, log, 0))
        order = len(questions), prompts, rollouts * prompts
        for step, indices in remaining_steps(run, log, roles.engines, *order, roles.ema):
            asked = [questions[index] for index in indices for _ in range(config.num_samples_per_prompt)]
            metrics = iterate(roles, asked, kl_coef, step)
            if config.adaptive_kl_target and "kl/sequence" in metrics:
                kl, metrics["kl/coef"] = float(metrics["kl/sequence"]), kl_coef
                kl_coef = adapted_coef(kl_coef, kl, config.adaptive_kl_target, len(asked), config.adaptive_kl_horizon)
                values["kl_coef"] = kl_coef
            if config.evaluates_at(step, rollouts):
                metrics |= evaluate(roles, held_out, log, step)
            log.scalars(step, metrics)
            keep_best(run, roles, step, metrics)
        save_roles(run, roles)


def iterate(roles: Roles, questions: list[Question], kl_coef: float, step: int) -> Metrics:
    seed = roles.config.seed
    metrics: Metrics = {}
    with timed(metrics, "step"):
        with timed(metrics, "generate"):
            rollout = roles.actor.answer(questions, [seed, Stream.ROLLOUT, step])
        experience = make_experience(roles, rollout, kl_coef, metrics)
        learn(roles, experience, kl_coef, [seed, Stream.SHUFFLE, step], metrics, step > roles.critic_warmup)
    metrics["perf/tokens_per_second"] = token_count(rollout.rows) / metrics["perf/step_seconds"]
    return metrics


def plan_rollouts(run: Run[RlhfConfig], questions: int) -> tuple[int, int]:
    """Prompts in a rollout, and rollouts in the run. The last rollout is filled from the next pass."""
    config, count = run.config, run.start.batch_ranks
    answers, minibatch = config.rollout_size(count), config.minibatch_size(count)
    prompts = answers // config.num_samples_per_prompt
    rollouts = run.length(questions, prompts)
    asked = f"{config.per_device_generation_batch_size} x {config.generation_batches} x {count}"
    grown = "=" if answers == config.requested_rollout_size(count) else "for whole groups and a minibatch, grown from"
    say("batch", f"{answers} answers per rollout {grown} {asked} (per device x generation batches x ranks)")
    each = f"{config.per_device_training_batch_size} x {config.gradient_accumulation_steps} x {count}"
    say("", f"{minibatch} answers per minibatch = {each} (per device x accumulation x ranks)")
    epochs = f"{config.ppo_epochs} x {math.ceil(answers / minibatch)} (epochs x minibatches)"
    say("", f"{config.updates_per_rollout(count)} updates per rollout = {epochs}")
    say("length", f"{rollouts:,} rollouts of {prompts} prompts, answers of up to {config.max_answer_seq_len:,} tokens")
    return prompts, rollouts
