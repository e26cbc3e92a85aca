"""DPO: step 2's pairs train the language model itself, with no reward model and no sampling."""

from collections.abc import Sequence

import torch
from deepspeed import DeepSpeedEngine

from tercet.algorithms.preference import pair_metrics
from tercet.config.supervised import DpoConfig
from tercet.data.packing import PackedBatch, Row
from tercet.data.tokens import Encoder
from tercet.models.export import export
from tercet.models.loading import load_policy, open_checkpoint
from tercet.models.memory import Role
from tercet.runtime.log import Metrics
from tercet.stages.common.passes import Objective, infer
from tercet.stages.common.prepare import prepare
from tercet.stages.common.supervised import fit, plan_steps


def run(config: DpoConfig) -> None:
    checkpoint = open_checkpoint(config.model_name_or_path, config.tokenizer_name_or_path)
    checkpoint.require_language_model()
    frozen = [] if config.lora_dim else [Role("reference", checkpoint, trained=False)]
    run = prepare(config.fitted_to(checkpoint.context), [Role("model", checkpoint), *frozen])
    config = run.config
    pairs, held_out = run.encode(Encoder.answer_pair, config.max_seq_len, "--max_seq_len")

    with run.started(plan_steps(run, len(pairs))) as log:
        with run.loading("model"):
            policy = load_policy(checkpoint, config.dtype)
        engine = run.train("model", policy, log.steps, DeepSpeedEngine)
        reference = run.reference(policy)

        def objective(batch: list[Row]) -> Objective:
            before = per_answer(infer(reference, batch, run.budget), batch).view(-1, 2)

            def of_micro_batch(indices: list[int], micro_batch: PackedBatch) -> dict[str, torch.Tensor]:
                now = per_answer(engine(micro_batch), [batch[index] for index in indices])
                return pair_metrics(config.beta * (now - before[indices].flatten()), len(batch))

            return of_micro_batch

        def evaluate() -> Metrics:
            gains = infer(policy, held_out, run.budget) - infer(reference, held_out, run.budget)
            return {**pair_metrics(config.beta * per_answer(gains, held_out), len(held_out))}

        fit(run, engine, log, pairs, objective, evaluate if held_out else dict)
        export(policy, run.template, run.manifest, run.folder)


def per_answer(logprobs: torch.Tensor, pairs: Sequence[Row]) -> torch.Tensor:
    """From [reads] to their sum over each answer, [2 * pairs]."""
    return torch.stack([part.sum() for part in logprobs.split([len(answer.reads) for row in pairs for answer in row])])
