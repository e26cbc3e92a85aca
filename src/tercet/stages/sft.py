"""Step 1: supervised fine-tuning, with the loss on the assistant's turns."""

from deepspeed import DeepSpeedEngine

from tercet.config.supervised import SftConfig
from tercet.data.packing import Row, read_count
from tercet.data.tokens import Encoder
from tercet.models.export import export
from tercet.models.loading import load_policy, open_checkpoint
from tercet.models.memory import Role
from tercet.runtime.log import Metrics
from tercet.stages.common.passes import Objective, infer
from tercet.stages.common.prepare import prepare
from tercet.stages.common.supervised import fit, plan_steps


def run(config: SftConfig) -> None:
    checkpoint = open_checkpoint(config.model_name_or_path, config.tokenizer_name_or_path)
    checkpoint.require_language_model()
    run = prepare(config.fitted_to(checkpoint.context), [Role("model", checkpoint)])
    config = run.config
    rows, held_out = run.encode(Encoder.demonstration, config.max_seq_len, "--max_seq_len")

    with run.started(plan_steps(run, len(rows))) as log:
        with run.loading("model"):
            policy = load_policy(checkpoint, config.dtype)
        engine = run.train("model", policy, log.steps, DeepSpeedEngine)

        def objective(batch: list[Row]) -> Objective:
            tokens = sum(map(read_count, batch))
            return lambda _, micro_batch: {"loss": -engine(micro_batch).sum() / tokens}

        def evaluate() -> Metrics:
            loss = -infer(policy, held_out, run.budget).double().mean()
            return {"loss": loss, "perplexity": loss.exp()}

        fit(run, engine, log, rows, objective, evaluate if held_out else dict)
        export(policy, run.template, run.manifest, run.folder)
