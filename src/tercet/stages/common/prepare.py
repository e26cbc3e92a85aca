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
from tercet.stages.common.run import Config, Run

# Flags for memory and logging. The inputs count by their contents, and not by their names.
INCIDENTAL = re.compile(
    r"output_dir|_path$|^save_|^eval_interval|tensorboard|dry_run"
    r"|micro_batch|checkpointing|zero_stage|offload|deepspeed_config|^dtype"
)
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
    inputs = [_stamp(Path(path)) for path in config.model_paths + config.other_inputs]
    identity = _hash(config.name, flags, selection.digests, inputs)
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


def _checkpoint_to_resume(config: StepConfig, identity: str) -> Saved | None:
    """An unfinished try is taken up even with --overwrite_output_dir, as a job that is requeued repeats its flags."""
    folder = Path(config.output_dir)
    if config.overwrite_output_dir and output.holds_finished_run(folder):
        return None
    saved = checkpoints.newest(folder)
    if len(set(ranks.gathered(saved and saved.step))) > 1:
        raise UsageError(f"The ranks see different checkpoints in {folder}. Use a disk that all nodes share.")
    return saved if saved and saved.identity == identity else None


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
    """Changes when a file does, or the weights in a folder, but not when they are copied to another disk."""
    if not path.exists():
        return str(path)  # a hub name
    digest = hashlib.sha256()
    for file in [path] if path.is_file() else sorted([*path.glob("*.safetensors"), *path.glob("*.bin")]):
        with file.open("rb") as stream:  # 64 samples, which of a small file are all of it
            size = file.stat().st_size
            for offset in range(0, size, max(2**16, size // 64)):
                stream.seek(offset)
                digest.update(stream.read(2**16))
    return digest.hexdigest()
