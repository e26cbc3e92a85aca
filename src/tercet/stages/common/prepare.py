"""All that a step settles before it loads weights: the data, the `auto` flags, and where an earlier try stopped."""

import hashlib
import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tercet.config.base import StepConfig
from tercet.config.errors import NothingToDo, UsageError
from tercet.data.splits import select_rows
from tercet.models.memory import Role, choose_dtype, fit_memory
from tercet.runtime import checkpoints, output, ranks
from tercet.runtime.checkpoints import Saved
from tercet.runtime.log import say
from tercet.runtime.manifest import Manifest
from tercet.stages.common.formats import format_notes, template_of
from tercet.stages.common.run import Config, Run, say_idle

# Flags for memory and logging. The inputs count by their contents, and not by their names.
INCIDENTAL = re.compile(
    r"output_dir|_path$|^save_|^eval_|tensorboard|dry_run|resume_with_changes"
    r"|micro_batch|checkpointing|zero_stage|offload|deepspeed_config|^dtype|rollout_backend|num_workers|^compile"
)
MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model")
LENGTH_AND_BATCH = re.compile(r"max_steps|num_train_epochs|batch_size|generation_batches|accumulation")


def prepare(config: Config, roles: list[Role]) -> Run[Config]:
    """The first role is the model that reads the data."""
    earlier = [role.checkpoint.manifest for role in roles if role.checkpoint.manifest]
    shares = list(dict.fromkeys(share for manifest in earlier for share in manifest.shares))
    selection = select_rows(config, shares)
    ranks.start()
    template = template_of(roles[0].checkpoint, config, selection.train)
    selection.notes.extend(format_notes(config, template, roles[0].checkpoint, selection.train))
    config = config.with_rates([role.prefix for role in roles if role.trained])
    config = replace(config, prompt_format=template.prompt_format)  # type: ignore[arg-type]

    # A flag at its default is left out, so that a flag which a later release adds does not change the hash.
    flags = {key: value for key, value in asdict(config).items() if config.is_set(key) and not INCIDENTAL.search(key)}
    changeable = {key: flags.pop(key) for key in list(flags) if LENGTH_AND_BATCH.search(key)}
    inputs = {"models": config.model_paths, "other files": config.other_inputs}
    flags |= {name: _hash([_stamp(Path(path)) for path in paths]) for name, paths in inputs.items()}
    identity = json.loads(json.dumps(flags | {"step": config.name, "data": _hash(selection.digests)}))
    output.require_free(config)
    resumed = _checkpoint_to_resume(config, identity)
    config = replace(config, dtype=choose_dtype(config, resumed and resumed.dtype))  # type: ignore[arg-type]
    fingerprint = _hash(identity, changeable, config.dtype)
    if ranks.smallest(output.is_finished(config, fingerprint)):
        say("finished", f"{config.output_dir} already holds this run. --overwrite_output_dir runs it again.")
        raise NothingToDo

    memory = ranks.smallest(ranks.total_memory())
    config = fit_memory(config, roles, config.longest_row, ranks.count(), memory, ranks.device().type)
    batch = config.global_batch(ranks.count())
    start = Saved(identity=identity, global_batch=batch, batch_ranks=ranks.count(), dtype=config.dtype)
    manifest = Manifest(
        step=config.name,
        fingerprint=fingerprint,
        data_split=config.data_split,
        shares=shares + selection.shares,
        prompt_format=template.prompt_format,
        system_prompt=template.system_prompt,
        chat_template_kwargs=template.variables,
    )
    by_name = {role.name: role for role in roles}
    return Run(config, by_name, template, selection, manifest, _continued(config, resumed) if resumed else start)


def _checkpoint_to_resume(config: StepConfig, identity: dict[str, Any]) -> Saved | None:
    """An unfinished try is taken up even with --overwrite_output_dir, as a job that is requeued repeats its flags."""
    folder = Path(config.output_dir)
    if config.overwrite_output_dir and output.holds_finished_run(folder):
        return None
    if not (saved := checkpoints.newest(folder)):
        say_idle(config, {"resume_with_changes": "there is no checkpoint"})
        return None
    before, now = (
        saved.identity | {"dtype": saved.dtype},
        identity | {"dtype": config.dtype.replace("auto", saved.dtype)},
    )
    changed = ", ".join(sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key)))
    if changed and config.resume_with_changes:
        say("warning", f"since the checkpoint, these have changed: {changed}")
    elif changed and config.overwrite_output_dir:
        return None
    elif changed:
        raise UsageError(
            f"--output_dir {folder} holds checkpoints of a run that differs in: {changed}. Choose another folder, or "
            "add --resume_with_changes to go on from them, or --overwrite_output_dir to discard them."
        )
    return replace(saved, identity=identity)


def _continued(config: StepConfig, saved: Saved) -> Saved:
    """On another number of ranks, the global batch stays."""
    for count in (ranks.count(), saved.batch_ranks):
        if config.global_batch(count) == saved.global_batch:
            return replace(saved, batch_ranks=count, dtype=config.dtype)
    raise UsageError(
        f"The checkpoint in {config.output_dir} has a global batch of {' and '.join(map(str, saved.global_batch))}, "
        "which these batch flags do not give. Put them back, or choose another --output_dir."
    )


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _stamp(path: Path) -> Any:
    """Changes when a file does, or a model in a folder, but not when it is copied to another disk."""
    if not path.exists():
        return str(path)  # a hub name
    digest = hashlib.sha256()
    for file in [path] if path.is_file() else sorted(each for each in path.iterdir() if each.suffix in MODEL_SUFFIXES):
        size = file.stat().st_size
        with file.open("rb") as stream:  # all of a small file, and 1,024 samples of a large one
            for offset in range(0, size, max(2**16, size // 1024)):
                stream.seek(offset)
                digest.update(stream.read(2**16))
    return digest.hexdigest()
