"""The rows that a tool may judge a model on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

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
            steps = {its.step for its in manifest.shares if share.digest == its.digest or share.source == its.source}
            if whole and steps:
                warnings.append(f"{model.path} was trained on rows of {share.source}")
            elif manifest.step in steps and (evaluated_on := _eval_data_path(model)):
                raise UsageError(
                    f"{model.path} was trained with --eval_data_path, so no row of {share.source} was held out from "
                    f"it. Use {' '.join(evaluated_on)} here too."
                )
    if not selection.held_out:
        raise UsageError(f"{', '.join(step.data_path)} has too few prompts to hold any out. Give held-out data.")
    return selection.held_out, list(dict.fromkeys(warnings))


def _eval_data_path(model: Checkpoint) -> list[str]:
    """Of the run that made the model. Step 3 keeps its flags beside actor/."""
    folder = Path(model.path).resolve()
    flags = (folder.parent if model.manifest and model.manifest.step == "rlhf" else folder) / "config.yaml"
    return yaml.safe_load(flags.read_bytes()).get("eval_data_path", []) if flags.is_file() else []
