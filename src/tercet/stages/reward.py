"""Step 2: a reward model, trained to score each chosen answer above its rejected one."""

from dataclasses import replace

from deepspeed import DeepSpeedEngine

from tercet.algorithms.preference import pair_metrics
from tercet.config.supervised import RewardConfig
from tercet.data.packing import Row
from tercet.data.tokens import Encoder
from tercet.models.export import export
from tercet.models.loading import give_pad_token, load_scorer, open_checkpoint
from tercet.models.memory import Role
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
            return {**pair_metrics(infer(scorer, held_out, run.budget), len(held_out), *shaping)}

        fit(run, engine, log, pairs, objective, evaluate if held_out else dict)
        scores = infer(scorer, pairs[:: max(1, len(pairs) // CALIBRATION_PAIRS)][:CALIBRATION_PAIRS], run.budget)
        manifest = replace(run.manifest, reward_mean=float(scores.mean()), reward_std=float(scores.std()))
        export(scorer, run.template, manifest, run.folder)
