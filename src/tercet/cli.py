"""The `tercet` command, which each `main.py` also calls."""

import argparse
import importlib
import io
import logging
import os
import signal
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

from tercet.config.base import StepConfig
from tercet.config.data import DataConfig
from tercet.config.demo import DemoConfig
from tercet.config.errors import NothingToDo, RankError, RunError, Stopped, UsageError
from tercet.config.parse import parse
from tercet.config.pipeline import PipelineConfig, parse_pipeline
from tercet.config.report import ReportConfig
from tercet.config.rlhf import RlhfConfig
from tercet.config.supervised import DpoConfig, RewardConfig, SftConfig
from tercet.config.tools import ChatConfig, CompareConfig, ScoreConfig

# A command's module is imported only after its flags have passed, since torch takes seconds to load.
COMMANDS: dict[str, tuple[type, str]] = {
    "sft": (SftConfig, "tercet.stages.sft"),
    "reward": (RewardConfig, "tercet.stages.reward"),
    "rlhf": (RlhfConfig, "tercet.stages.rlhf.loop"),
    "dpo": (DpoConfig, "tercet.stages.dpo"),
    "pipeline": (PipelineConfig, "tercet.tools.pipeline"),
    "chat": (ChatConfig, "tercet.tools.chat"),
    "score": (ScoreConfig, "tercet.tools.score"),
    "compare": (CompareConfig, "tercet.tools.compare"),
    "report": (ReportConfig, "tercet.tools.report"),
    "data": (DataConfig, "tercet.tools.data"),
    "demo": (DemoConfig, "tercet.tools.demo"),
}
# A launcher kills every rank once one exits. The others wait this long, so that a mistake is reported once,
# by the node's first rank, and is still reported if only they have met it.
GRACE_SECONDS = 20


def main(arguments: list[str] | None = None) -> None:
    # The launcher's --local_rank repeats the LOCAL_RANK variable.
    launcher = argparse.ArgumentParser(prog="tercet", add_help=False, allow_abbrev=False)
    launcher.add_argument("--local_rank", "--local-rank")
    _, arguments = launcher.parse_known_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # what is piped on is UTF-8, as every file is, in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    first_on_node = os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        with suppress(NothingToDo):
            _dispatch(arguments, first_on_node)
        sys.stdout.flush()  # here, where a closed pipe is caught
        _record(0)
    except RunError as error:
        _record(error.exit_status)
        if first_on_node or not isinstance(error, Stopped):  # all ranks stop together, and none need wait
            time.sleep(0 if first_on_node or isinstance(error, RankError) else GRACE_SECONDS)
            print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except SystemExit as stop:  # tyro has printed the help, or what is wrong with the flags
        _record(2 if stop.code else 0)
        time.sleep(0 if first_on_node or not stop.code else GRACE_SECONDS)
        raise
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        sys.exit(128 + signal.SIGPIPE)


def _record(status: int) -> None:
    """For the launch scripts. `deepspeed` exits with 0 if its launcher is killed, and `srun` reports any task's."""
    if (path := os.environ.get("TERCET_STATUS_FILE")) and os.environ.get("LOCAL_RANK", "0") == "0":
        with suppress(OSError):  # the script is on another node
            Path(path).write_text(str(status))


def _dispatch(arguments: list[str], speak: bool) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: tercet COMMAND [FLAGS]    (tercet COMMAND --help lists the flags)\n")
        print("\n".join(f"  {name:10}{kind.__doc__}" for name, (kind, _) in COMMANDS.items()))
        return
    command, *flags = arguments
    if command not in COMMANDS:
        raise UsageError(f"There is no command {command!r}. Choose one of {', '.join(COMMANDS)}.")
    kind, module = COMMANDS[command]
    program = f"tercet {command}"
    config: object = parse_pipeline(flags, speak) if kind is PipelineConfig else parse(kind, flags, program, speak)
    _quieten_libraries()
    importlib.import_module(module).run(config)
    # A dry run, and a run that was finished already, have left by NothingToDo.
    if isinstance(config, StepConfig) and os.environ.get("RANK", "0") == "0":
        importlib.import_module("tercet.tools.report").write_report(Path(config.output_dir))


def _quieten_libraries() -> None:
    # A filter, since DeepSpeed sets its logger's level, and logs, while it is being imported.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    # DeepSpeed makes these calls.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()  # and with it the hub's, which show downloads
    if sys.stderr.isatty() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        huggingface_hub.utils.enable_progress_bars()
