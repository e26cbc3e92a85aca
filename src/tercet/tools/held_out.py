"""The rows that a tool may judge a model on."""

from collections.abc import Sequence

from tercet.config.errors import UsageError
from tercet.config.rlhf import RlhfConfig
from tercet.data.cache import chained
from tercet.data.layouts import Example
from tercet.data.splits import hold_out, read_sources
from tercet.models.loading import Checkpoint


def rows_to_judge(step: RlhfConfig, models: list[Checkpoint], whole: bool) -> tuple[Sequence[Example], list[str]]:
    """All rows of `step.data_path`, or those that the steps hold out of it; and warnings about them."""
    sources, warnings = read_sources(step, step.data_path).values(), []
    for model in models:
        if not (manifest := model.manifest):
            continue
        for source in sources:
            used = [its for its in manifest.shares if its.is_of(source.name, source.digest)]
            used = [its for its in used if its.step != "reward" or manifest.step == "reward"]  # a policy did not see it
            if whole and used:
                warnings.append(f"{model.path} was trained on rows of {source.name}")
            elif steps := [its.step for its in used if not its.holds_out]:
                raise UsageError(
                    f"{model.path} was trained with --eval_data_path in its {steps[0]} step, so no row of "
                    f"{source.name} was held out from it. Give that held-out data here too."
                )
    parts = [part for source in sources for part in ((source.train, source.test) if whole else hold_out(source)[1:])]
    if not (rows := chained(parts)):
        raise UsageError(f"{', '.join(step.data_path)} has too few prompts to hold any out. Give held-out data.")
    return rows, list(dict.fromkeys(warnings))
