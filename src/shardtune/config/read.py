"""From what the user typed to resolved options."""

import os
from collections.abc import Callable
from pathlib import Path

from shardtune.config.given import Setting, Settings, normalize, suggestion
from shardtune.config.options import Options, SourceOptions
from shardtune.config.resolve import FIXED_BY_ADAPTER
from shardtune.config.run_file import read_run_settings, without_defaults
from shardtune.config.stored_runs import carried_by_adapter, result_settings, run_folder_of
from shardtune.config.trainers.accelerate import read_accelerate_environment, read_accelerate_file
from shardtune.config.trainers.table import Translation
from shardtune.config.trainers.translate import TABLES, trainer_hint, translate
from shardtune.config.validate import validate
from shardtune.console import notice
from shardtune.errors import UserError

PLAN_ONLY = ("gpus", "nodes", "gpu_type")
ALTERNATIVES = {"batch_size": "batch_tokens", "batch_tokens": "batch_size"}


def read_options(
    words: list[str],
    flags: Settings,
    count_ranks: Callable[[int | None], int],
    for_plan: bool = False,
    of_result: bool = False,
) -> Options:
    """Return a command's resolved options.

    Flags override the YAML file, which overrides accelerate's file, which overrides accelerate's environment.

    With `of_result`, a run's folder or its own run.yaml stands for what the run trained.
    """
    settings = _merge_file(words, flags, of_result)
    named = {name: settings.pop(name) for name in SourceOptions.model_fields if name in settings}
    sources = validate(SourceOptions, named).model_dump()
    hardware = read_accelerate_environment()
    if sources["accelerate_config"]:
        hardware |= _read_accelerate(sources["accelerate_config"], for_plan)
    if not for_plan:
        hardware.pop("nodes", None)
        if described := [name for name in PLAN_ONLY if settings.pop(name, Setting(None, "")).value is not None]:
            notice(f"No effect here: {', '.join(described)} (only `plan` takes a description of the machine).")

    def world_size(native: Settings) -> int:
        machine = validate(Options, {k: s for k, s in (hardware | native).items() if k in ("nproc", "gpus", "nodes")})
        return count_ranks(machine.gpus or machine.nproc) * (machine.nodes or 1)

    if trainer := sources["from"]:
        translation = translate(trainer, settings, world_size)
        precision = Setting(TABLES[trainer].precision, "precision")
        settings = {"precision": precision} | hardware | translation.options | translation.native
        _tell(translation)
        if for_plan and translation.uses_default_data:
            settings = {name: setting for name, setting in settings.items() if not name.endswith("dataset")}
    else:
        _refuse_foreign_keys(settings)
        settings = carried_by_adapter(settings) | settings
        settings = hardware | {
            name: setting for name, setting in settings.items() if name not in hardware or setting.value is not None
        }
    options = validate(Options, without_defaults(settings))
    resolved = options.resolved()
    if options.adapter and (idle := [name for name in FIXED_BY_ADAPTER if name in options.model_fields_set]):
        notice(f"No effect here: {', '.join(idle)} (the rank, alpha and targets of the adapter apply).")
    if options.lora_dropout and not options.objective_traits.dropout:
        notice("No effect here: lora_dropout (dropout is off in preference tuning).")
    return resolved


def _merge_file(words: list[str], flags: Settings, of_result: bool) -> Settings:
    flags = dict(flags)
    files = [str(flags.pop("config").value)] if "config" in flags else []
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key.isidentifier() and not word.endswith((".yaml", ".yml")):
            flags[normalize(key)] = Setting(value, key)
        else:
            files.append(word)
    if len(files) > 1:
        raise UserError(f"expected at most one YAML file, and found: {', '.join(files)}. Each option needs its --name.")
    if of_result and files and "adapter" not in flags and (run := run_folder_of(Path(files[0]).expanduser())):
        return result_settings(run, flags)
    from_file = read_run_settings(files[0]) if files else {}
    return {name: setting for name, setting in from_file.items() if ALTERNATIVES.get(name) not in flags} | flags


def _read_accelerate(path: str, for_plan: bool) -> Settings:
    translation = Translation()
    environment = read_accelerate_file(path, translation)
    if not for_plan and "RANK" not in os.environ:
        os.environ.update(environment)
    _tell(translation)
    return translation.options


def _refuse_foreign_keys(settings: Settings) -> None:
    unknown = [key for key in settings if key not in Options.model_fields]
    if unknown and (hint := trainer_hint(unknown)):
        raise UserError(
            f"{settings[unknown[0]].origin} is not an option.{hint}{suggestion(unknown[0], Options.model_fields)}"
        )


def _tell(translation: Translation) -> None:
    for line in translation.lines():
        notice(line)
