"""Step 2: a reward model, trained to score each chosen answer above its rejected one."""

from dataclasses import replace

import torch
from deepspeed import DeepSpeedEngine

from tercet.algorithms.preference import pair_checks, pair_metrics
from tercet.config.supervised import RewardConfig
from tercet.data.order import evenly_spaced
from tercet.data.packing import Row, row_costs, token_count
from tercet.data.tokens import Encoder
from tercet.models.export import export
from tercet.models.loading import give_pad_token, load_scorer, open_checkpoint
from tercet.models.memory import Role
from tercet.runtime.intervals import share_interval
from tercet.runtime.log import Metrics
from tercet.stages.common.passes import Objective, infer
from tercet.stages.common.prepare import prepare
from tercet.stages.common.supervised import fit, plan_steps

# Training pairs from which the exported mean and spread of the scores are taken.
CALIBRATION_PAIRS = 32


def run(config: RewardConfig) -> None:
    checkpoint = open_checkpoint(config.model_name_or_path, config.tokenizer_name_or_path)
    checkpoint.require_scorer()
    run = prepare(config.fitted_to(checkpoint.context), [Role("model", checkpoint, is_scorer=True)])
    config = run.config
    pairs, held_out = run.encode(Encoder.pair, config.max_seq_len, "--max_seq_len")

    with run.started(plan_steps(run, len(pairs))) as log:
        with run.loading("model"):
            scorer = load_scorer(checkpoint, config.dtype, config.seed)
            give_pad_token(scorer, checkpoint.tokenizer, run.template.last_tokens)
        engine = run.train("model", scorer, log.steps, DeepSpeedEngine)

        shaping = config.margin, config.centering_coef

        def objective(batch: list[Row]) -> Objective:
            return lambda _, micro_batch: pair_metrics(engine(micro_batch), len(batch), *shaping)

        def evaluate() -> Metrics:
            scores, count = infer(scorer, held_out, run.budget).cpu(), len(held_out)
            lengths = torch.tensor([answer_lengths(pair) for pair in held_out])
            metrics = pair_metrics(scores, count, *shaping) | pair_checks(scores, lengths)
            low, high = share_interval(float(metrics["accuracy"]), count)
            return {**metrics, "pairs": count, "accuracy_low": low, "accuracy_high": high}

        fit(run, engine, log, pairs, objective, evaluate if held_out else dict)
        scores = infer(scorer, evenly_spaced(pairs, CALIBRATION_PAIRS), run.budget)
        manifest = replace(run.manifest, reward_mean=float(scores.mean()), reward_std=float(scores.std()))
        export(scorer, run.template, manifest, run.folder)


def answer_lengths(pair: Row) -> list[int]:
    """In tokens, from where the two conversations part."""
    shared = token_count([pair]) - row_costs([pair], padded=False)[0]
    return [len(conversation.ids) - shared for conversation in pair]
