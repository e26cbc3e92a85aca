"""The rows that a tool may judge a model on."""

from collections.abc import Sequence
from dataclasses import replace

from tercet.config.errors import UsageError
from tercet.config.rlhf import RlhfConfig
from tercet.data.layouts import Example
from tercet.data.splits import select_rows
from tercet.models.loading import Checkpoint


def rows_to_judge(step: RlhfConfig, models: list[Checkpoint], whole: bool) -> tuple[Sequence[Example], list[str]]:
    """All rows of `step.data_path`, or those that the steps hold out of it; and warnings about them."""
    step = replace(step, data_split=step.whole_split, eval_data_path=step.data_path if whole else ())
    selection, warnings = select_rows(step, []), []
    for model in models:
        if not (manifest := model.manifest):
            continue
        for share in selection.shares:
            used = [its for its in manifest.shares if share.digest == its.digest or share.source == its.source]
            used = [its for its in used if its.step != "reward" or manifest.step == "reward"]  # a policy did not see it
            if whole and used:
                warnings.append(f"{model.path} was trained on rows of {share.source}")
            elif steps := [its.step for its in used if not its.holds_out]:
                raise UsageError(
                    f"{model.path} was trained with --eval_data_path in its {steps[0]} step, so no row of "
                    f"{share.source} was held out from it. Give that held-out data here too."
                )
    if not selection.held_out:
        raise UsageError(f"{', '.join(step.data_path)} has too few prompts to hold any out. Give held-out data.")
    return selection.held_out, list(dict.fromkeys(warnings))
