"""The flags of `tercet pipeline`, and how its file and flags become the command lines of the steps."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml
from tyro.conf import Suppress

from tercet.config.errors import UsageError
from tercet.config.parse import as_flag, flags_from, parse, refuse_repeats, suggestion, take_files
from tercet.config.rlhf import RlhfConfig
from tercet.config.supervised import RewardConfig, SftConfig
from tercet.config.tools import CompareConfig

SECTIONS: dict[str, type] = {"sft": SftConfig, "reward": RewardConfig, "rlhf": RlhfConfig, "compare": CompareConfig}
TYPES = {name: {each.name: each.type for each in fields(kind)} for name, kind in SECTIONS.items()}
# What is not handed to the sections as it stands.
OWN = ("model_name_or_path", "output_dir", "dry_run", "num_gpus", "help")

Flags = dict[str, list[str]]
"""For each flag's name, its words on a command line. A YAML null has none."""


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    """Run the three steps and the comparison. A step's flag goes to all that have it, and --STEP.FLAG to one."""

    model_name_or_path: str
    """The model that step 1 starts from: a folder or a hub name."""
    data_path: tuple[str, ...] = ()
    """The data of every step that names none of its own. Preference pairs serve all three."""
    output_dir: str = "output/pipeline"
    """Where sft/, reward/, rlhf/, compare/ and the report go."""
    num_gpus: int | None = None
    """Ranks of each step. Unset, one per visible GPU, or one on a CPU."""
    dry_run: bool = False
    """Check every step and print its plan, but load no weights."""
    arguments: Suppress[tuple[str, ...]] = ()
    commands: Suppress[dict[str, list[str]]] = field(default_factory=dict)
    not_in_step_3: Suppress[tuple[str, ...]] = ()
    """Shared flags, such as lora_dim, that step 3 has only with a prefix, and is not given so."""

    def __post_init__(self) -> None:
        if self.num_gpus is not None and self.num_gpus < 1:
            raise UsageError(f"--num_gpus is {self.num_gpus}. Give a value above 0.")

    def step(self, name: str, speak: bool = True) -> Any:
        """The config that a section's command line gives."""
        try:
            return parse(SECTIONS[name], self.commands[name], f"tercet {name}", speak)
        except UsageError as error:
            raise UsageError(f"In {name}: {error}") from error


def parse_pipeline(arguments: list[str], speak: bool = True) -> PipelineConfig:
    """A section's key beats a shared one, and a flag beats the file. Every step's flags are checked here."""
    files, rest = take_files(["--help" if word == "-h" else word for word in arguments], "tercet pipeline")
    own: Flags = {}
    sections: dict[str, Flags] = {name: {} for name in SECTIONS}
    shared = []
    for layer in (*map(_from_file, files), _grouped(rest)):
        for key, words in sorted(layer.items(), key=lambda item: "." in item[0]):
            section, _, name = key.rpartition(".")
            if key in OWN:
                own[key] = words
                continue
            for taker in _takers(section, name):
                sections[taker][name] = words
            shared += [] if section else [name]
    config = parse(PipelineConfig, _joined(own), "tercet pipeline", speak)
    missed = tuple(name for name in shared if f"actor_{name}" in TYPES["rlhf"].keys() - sections["rlhf"].keys())
    config = replace(config, arguments=tuple(arguments), commands=_chained(config, sections), not_in_step_3=missed)
    first, _, third, _ = (config.step(name, speak) for name in SECTIONS)
    if first.eval_data_path and not third.eval_data_path and {*first.data_path} & {*third.data_path}:
        raise UsageError(
            "With its eval_data_path, step 1 would train on the prompts that step 3 and the comparison hold out. "
            "Give eval_data_path to rlhf too, or to neither."
        )
    return config


def _takers(section: str, name: str) -> list[str]:
    """The sections that a flag goes to. The comparison takes what it shares with step 3 from there."""
    if section and section not in SECTIONS:
        raise UsageError(f"The pipeline has no section {section}. Choose one of {', '.join(SECTIONS)}.")
    if section and name in ("output_dir", "dry_run"):
        raise UsageError(f"{name} is the whole pipeline's, and cannot be set for {section}. Set it once, at the top.")
    candidates = [section] if section else list(SECTIONS)
    takers = [each for each in candidates if name in TYPES[each]]
    if not takers:
        close = suggestion(name, [key for each in candidates for key in TYPES[each]])
        cure = close or f"See tercet {section or 'STEP'} --help for the flags."
        raise UsageError(f"{name} is no flag of {section or 'any step'}. {cure}")
    return [each for each in takers if each != "compare"] if "rlhf" in takers else takers


def _chained(config: PipelineConfig, sections: dict[str, Flags]) -> dict[str, list[str]]:
    """Each step starts from those before it, unless its section names another model."""
    sft, reward, rlhf = (str(Path(config.output_dir, name)) for name in ("sft", "reward", "rlhf"))
    models: dict[str, dict[str, Any]] = {
        "sft": {"model_name_or_path": config.model_name_or_path},
        "reward": {"model_name_or_path": sft},
        "rlhf": {"actor_model_name_or_path": sft, "reward_model_name_or_path": reward},
        "compare": {"model_name_or_path": [sft, f"{rlhf}/actor"]},
    }
    commands: dict[str, Flags] = {}
    for name, flags in sections.items():
        settings = {**models[name], "output_dir": Path(config.output_dir, name)}
        commands[name] = {key: as_flag(key, value, TYPES[name][key]) for key, value in settings.items()}
        if name == "compare":
            commands[name] = _from_step_3(commands["rlhf"], flags) | commands[name]
        elif not flags.get("data_path"):
            raise UsageError(f"The pipeline has no data for {name}. Give --data_path, or a --config that names it.")
        commands[name] |= flags
    return {name: _joined(flags) for name, flags in commands.items()}


def _from_step_3(third: Flags, own: Flags) -> Flags:
    """The comparison has step 3's judges, sampling and, unless it names its own, held-out prompts."""
    data = ("data_path", "eval_data_path")
    left_out = data if own.keys() & data else data[:1] if third.get("eval_data_path") else ()
    return {key: words for key, words in third.items() if key in TYPES["compare"] and key not in left_out}


def _from_file(path: Path) -> Flags:
    types = {key: kind for section in TYPES.values() for key, kind in section.items()}
    flags = _grouped(flags_from(path, types | TYPES["sft"] | {"num_gpus": int} | dict.fromkeys(SECTIONS, dict)))
    for key, node in root.value if flags and (root := yaml.compose(path.read_bytes())) else ():
        if (section := key.value) not in SECTIONS or section not in flags:
            continue
        if not isinstance(node, yaml.MappingNode):
            raise UsageError(f"--config {path} has no settings under {section}. Indent a `key: value` per line there.")
        refuse_repeats(node, path, f" under {section}")
        for name, value in json.loads(flags.pop(section)[0].partition("=")[2]).items():
            flags[f"{section}.{name}"] = [] if value in (None, []) else as_flag(name, value, TYPES[section].get(name))
    return flags


def _grouped(arguments: list[str]) -> Flags:
    """`--rlhf.seed 1` becomes `rlhf.seed`, with the words `--seed 1`."""
    flags: Flags = {}
    words = None
    for word in arguments:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            section, dot, name = key.replace("-", "_").rpartition(".")
            if (key := section + dot + name.removeprefix("no_")) in flags:
                raise UsageError(f"--{key} is given twice, and the second would replace the first. Give it once.")
            words = flags[key] = [f"--{name}{equals}{value}"]
        elif words:
            words.append(word)
        else:
            raise UsageError(f"{word} follows no flag. Give a pipeline's file as --config {word}.")
    return flags


def _joined(flags: Flags) -> list[str]:
    return [word for words in flags.values() for word in words]
