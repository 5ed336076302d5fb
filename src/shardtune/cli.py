"""The commands: parse, call one function, print. Each imports what it needs, so that a mistake is reported at once."""

import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from shardtune.config.export_options import ChatOptions, ExportOptions
from shardtune.config.given import Settings, as_bool, parse_flags, suggestion
from shardtune.config.help import describe_flags
from shardtune.config.options import RUN_GROUPS, Options
from shardtune.config.validate import switches_of, validate
from shardtune.errors import UserError
from shardtune.parallel.cluster import adopt_slurm_step, count_ranks, report_failure
from shardtune.parallel.restart import allow_restart, read_once
from shardtune.version import VERSION


@contextmanager
def _importing() -> Iterator[None]:
    """Searching PyTorch's and Transformers' objects for garbage takes a third of their import, and as long at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def train(words: list[str], flags: Settings) -> None:
    """Fine-tune a model. The same command again resumes."""
    options = _read_run(words, flags)
    with _importing():
        from shardtune.commands.train import train_model

    train_model(options)


def plan(words: list[str], flags: Settings) -> None:
    """Say whether a run fits, and how, without reading a weight."""
    as_json = _take_json(flags)
    options = _read(words, flags, for_plan=True)
    with _importing():
        from shardtune.commands.plan import show_plan

    show_plan(options, as_json)


def data(words: list[str], flags: Settings) -> None:
    """Show the tokens, and which of them are trained."""
    as_json = _take_json(flags)
    options = _read_run(words, flags)
    with _importing():
        from shardtune.commands.data import show_examples

    show_examples(options, as_json)


def evaluate(words: list[str], flags: Settings) -> None:
    """Print the loss of a run's result, or of --model with or without --adapter."""
    as_json = _take_json(flags)
    options = _read_run(words, flags, of_result=True)
    with _importing():
        from shardtune.commands.evaluate import show_evaluation

    show_evaluation(options, as_json)


def export(words: list[str], flags: Settings) -> None:
    """Write a run's result as one model."""
    folder, options = _run_folder(words), validate(ExportOptions, flags)
    with _importing():
        from shardtune.commands.export import export_run

    export_run(folder, options)


def chat(words: list[str], flags: Settings) -> None:
    """Talk to a run's result."""
    folder, options = _run_folder(words), validate(ChatOptions, flags)
    with _importing():
        from shardtune.commands.chat import chat_with_run

    chat_with_run(folder, options)


def fetch(words: list[str], flags: Settings) -> None:
    """Download a run's model and data, for a node without internet."""
    options = _read(words, flags)
    with _importing():
        from shardtune.commands.fetch import fetch_run

    fetch_run(options)


def doctor(words: list[str], flags: Settings) -> None:
    """Check that this machine is ready."""
    if words or flags.keys() - {"nproc"}:
        raise UserError("doctor takes only --nproc.")
    with _importing():
        from shardtune.commands.doctor import examine_machine

    examine_machine(validate(Options, flags))


@dataclass(frozen=True)
class Command:
    run: Callable[[list[str], Settings], None]
    arguments: str
    groups: tuple[type[BaseModel], ...]
    # Whether starting it again half way does no harm.
    is_repeatable: bool = False


_RUN = "[RUN.yaml] [--option value ...]"
COMMANDS = {
    "train": Command(train, _RUN, RUN_GROUPS, is_repeatable=True),
    "plan": Command(plan, f"{_RUN} [--json]", RUN_GROUPS),
    "data": Command(data, f"{_RUN} [--json]", RUN_GROUPS),
    "eval": Command(evaluate, "[RUN_DIR | RUN.yaml] [--option value ...] [--json]", RUN_GROUPS, is_repeatable=True),
    "export": Command(export, "RUN_DIR --to PATH [--option value ...]", (ExportOptions,)),
    "chat": Command(chat, "RUN_DIR [--option value ...]", (ChatOptions,)),
    "fetch": Command(fetch, _RUN, RUN_GROUPS),
    "doctor": Command(doctor, "[--nproc N]", (), is_repeatable=True),
}


def _read(words: list[str], flags: Settings, for_plan: bool = False, of_result: bool = False) -> Options:
    from shardtune.config.read import read_options

    return read_options(words, flags, count_ranks, for_plan, of_result)


def _read_run(words: list[str], flags: Settings, of_result: bool = False) -> Options:
    options = read_once(lambda: _read(words, flags, of_result=of_result))
    if not options.dataset:
        raise UserError("no data is given. Add --dataset with a file, a folder or a hub name.")
    return options


def _take_json(flags: Settings) -> bool:
    return "json" in flags and as_bool(flags.pop("json"))


def _run_folder(words: list[str]) -> Path:
    if len(words) != 1:
        raise UserError(f"expected one run folder or checkpoint before the flags, and found {len(words)}.")
    return Path(words[0]).expanduser()


def _dispatch(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name == "--version":
        print(f"shardtune {VERSION}")
    elif name in ("-h", "--help", "help"):
        print("usage: shardtune COMMAND [RUN.yaml] [--option value ...]\n")
        print("\n".join(f"  {name:8}{command.run.__doc__}" for name, command in COMMANDS.items()))
        print("\n`shardtune COMMAND --help` lists the options.")
    elif name not in COMMANDS:
        raise UserError(f"'{name}' is not a command.{suggestion(name, COMMANDS)} There are {', '.join(COMMANDS)}.")
    elif {"-h", "--help"} & set(rest):
        command = COMMANDS[name]
        print(f"usage: shardtune {name} {command.arguments}\n\n{command.run.__doc__}\n{describe_flags(command.groups)}")
    else:
        adopt_slurm_step()
        if COMMANDS[name].is_repeatable:
            allow_restart("shardtune", *arguments)
        switches = {"json"}.union(*map(switches_of, COMMANDS[name].groups))
        COMMANDS[name].run(*parse_flags(rest, switches))


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack characters that the data or a reply holds.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # As in `shardtune data | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except UserError as error:
        return report_failure(str(error), error.exit_status)
    except Exception:
        return report_failure(f"unexpected error:\n{traceback.format_exc().rstrip()}", 1)
    return 0
