"""Axolotl's `datasets` and `test_datasets`, and the template that they are read with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shardtune.config.given import Setting
from shardtune.config.options import option
from shardtune.config.trainers import common
from shardtune.config.trainers.table import Keys, Translation, nested
from shardtune.config.validate import validate
from shardtune.errors import UserError

_OWN, _OWN_OR = "tokenizer_default", "tokenizer_default_fallback_"
# Built into shardtune. The first three are Axolotl's too.
_BUILT_IN = ("alpaca", "chatml", "llama3", "plain", "none")


class DataKeys(Keys):
    datasets: object = None
    test_datasets: object = None
    chat_template: str = _OWN
    chat_template_jinja: str | None = None
    train_on_inputs: bool = False
    excess_length_strategy: Literal["drop", "truncate"] = "drop"
    rl: Literal["dpo", "ipo", "orpo", "kto"] | None = None


@dataclass(frozen=True)
class Reading:
    """How an entry's rows become text. A run has one of these."""

    template: str | None = None
    columns: dict[str, str] | None = None
    config: str | None = None
    # Preference rows without a `type` reach TRL as they are.
    is_raw: bool = False


class DatasetKeys(Keys):
    path: str = option(..., "each entry of datasets names its data.")
    type: Literal["alpaca", "chat_template", "chat_template.default", "completion"] | None = None
    split: str | None = None
    name: str | None = None
    ds_type: str | None = None
    data_files: list[str] = []  # noqa: RUF012
    chat_template: str | None = None
    field: str | None = None
    field_messages: str | None = None
    field_chosen: str | None = None
    field_rejected: str | None = None
    message_field_role: Literal["role", "from"] = "role"
    message_field_content: Literal["content", "value"] = "content"
    message_property_mappings: dict[Literal["role", "content"], Literal["role", "content", "from", "value"]] = {}  # noqa: RUF012
    roles_to_train: list[Literal["assistant", "gpt"]] = []  # noqa: RUF012
    train_on_eos: Literal["turn"] = "turn"

    def sources(self, out: Translation, key: str) -> list[str]:
        if self.data_files and not Path(self.path).is_file():
            return common.data_file_sources(out, key, self.path, self.data_files, self.split)
        is_usual = self.split is None or (self.split, key) == ("train", "datasets")
        return [self.path if is_usual else f"{self.path}:{self.split}"]

    def reading(self, has_preferences: bool) -> Reading:
        fields = {"text": self.field, "messages": self.field_messages}
        fields |= {"chosen": self.field_chosen, "rejected": self.field_rejected}
        # `messages` and `conversations` are both recognised without being named.
        columns = {ours: name for ours, name in fields.items() if name and name not in (ours, "conversations")}
        template = "alpaca" if self.type == "alpaca" else self.chat_template
        return Reading(template, columns or None, self.name, has_preferences and self.type is None)


def set_data(keys: DataKeys, out: Translation) -> None:
    out.set(overlong="drop" if keys.excess_length_strategy == "drop" else "cut")
    out.set(train_on="all" if keys.train_on_inputs else None)
    train, test = (_entries(out.given.get(name)) for name in ("datasets", "test_datasets"))
    out.set(dataset=[name for entry in train for name in entry.sources(out, "datasets")])
    out.set(eval_dataset=[name for entry in test for name in entry.sources(out, "test_datasets")])
    readings = [entry.reading(bool(keys.rl)) for entry in train + test] if train else [Reading()]
    reading = readings[0]
    if any(other != reading for other in readings):
        raise out.refusal("datasets", "one run has one template and one set of columns, so convert them to one form")
    out.set(columns=reading.columns, dataset_config=reading.config, chat_template=_template(keys, reading, out))
    common.read_as_datasets_does(out, text_prompts="raw" if reading.is_raw else "template")
    if train and all(entry.type == "completion" for entry in train + test):
        # The text alone is trained there, whatever else a row holds.
        out.default(columns={"text": "text"})


def _template(keys: DataKeys, reading: Reading, out: Translation) -> str | None:
    """Return our `chat_template`, which is None for the model's own."""
    name, key = (reading.template, "datasets") if reading.template else (keys.chat_template, "chat_template")
    if name == "jinja" and not keys.chat_template_jinja:
        raise out.refusal(key, "add chat_template_jinja with the template")
    if name in ("jinja", _OWN):
        return keys.chat_template_jinja
    if name.startswith(_OWN_OR):
        if common.may_have_template(out):
            return None
        name = name.removeprefix(_OWN_OR)
    # What is not a name is a file or Jinja text.
    if name in _BUILT_IN or not name.isidentifier():
        return name
    common.stand_in_for_template(out, key, name)
    return None


def _entries(setting: Setting | None) -> list[DatasetKeys]:
    if setting is None:
        return []
    if not isinstance(setting.value, list):
        raise UserError(f"{setting.origin} should be a list of entries, each with a path and a type.")
    entries = (Setting(entry, f"{setting.origin}[{index}]", True) for index, entry in enumerate(setting.value))
    return [validate(DatasetKeys, nested(entry)) for entry in entries]
