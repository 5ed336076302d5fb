"""Settings become typed options, or one message that names the setting as the user spelled it."""

import os
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from shardtune.config.given import Setting, Settings, as_list, as_mapping, as_tokens, suggestion
from shardtune.errors import UserError

Declared = TypeVar("Declared", bound=BaseModel)
# Lists whose items are any text, under our name and other trainers'.
_TOKEN_LISTS = ("added_tokens", "add_tokens", "add_special_tokens")


def switches_of(declared: type[BaseModel]) -> set[str]:
    """Return the options that may stand without a value."""
    fields = declared.model_fields.items()
    return {name for name, field in fields if bool in (field.annotation, *get_args(field.annotation))}


def validate(declared: type[Declared], settings: Settings) -> Declared:
    for name, setting in settings.items():
        if name not in declared.model_fields:
            hint = suggestion(name, declared.model_fields) or " `--help` lists the options."
            raise UserError(f"{setting.origin} is not an option.{hint}")
    given = {name: setting for name, setting in settings.items() if setting.value is not None}
    try:
        return declared(**{name: _shape(declared, name, setting) for name, setting in given.items()})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        if name not in given:
            raise UserError(f"--{name} is required: {declared.model_fields[name].description}") from None
        problems = [problem["msg"] for problem in error.errors() if problem["loc"][0] == name]
        expected = "Input should be auto, true or false" if len(problems) > 1 and name in switches_of(declared) else ""
        reason = (expected or problems[0]).removeprefix("Value error, ").replace("Input should", "it should")
        raise UserError(f"{given[name].origin} is {given[name].value!r:.200}: {reason}.") from None


def _shape(declared: type[BaseModel], name: str, setting: Setting) -> Any:
    value, kind = setting.value, get_origin(declared.model_fields[name].annotation)
    if isinstance(value, bool) and name not in switches_of(declared):
        raise UserError(f"{setting.origin} needs a value: {declared.model_fields[name].description}")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is list:
        split = as_tokens if name in _TOKEN_LISTS else as_list
        parts = split(value)
        if isinstance(value, list) and setting.origin.startswith("--"):
            parts = [part for word in parts for part in split(word)]
        # A repeated list adds up. Of any other repeated flag the last wins, as in every other trainer.
        earlier = _shape(declared, name, setting.earlier) if setting.earlier else []
        return earlier + [os.fspath(part) if isinstance(part, os.PathLike) else part for part in parts]
    if kind is dict:
        try:
            return as_mapping(value)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{setting.origin} is {value!r:.200}, which is not valid JSON: {error}.") from None
    takes_words = list[str] in get_args(declared.model_fields[name].annotation)
    if isinstance(value, list) and setting.origin.startswith("--") and not takes_words:
        raise UserError(f"{setting.origin} takes one value and got {len(value)}: {' '.join(value)}. Quote any spaces.")
    return value
