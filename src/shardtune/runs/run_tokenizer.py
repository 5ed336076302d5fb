"""The tokenizer that a run's result is prompted through."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from shardtune.config.given import read_settings
from shardtune.config.options import Options
from shardtune.config.run_file import RUN_FILE
from shardtune.console import notice
from shardtune.data.chat.tokenizer import load_tokenizer
from shardtune.data.prepare import prepare_data
from shardtune.errors import UserError

_SAMPLED_ROWS = 256


def run_tokenizer(run_dir: Path, run: Options, revision: str | None) -> PreTrainedTokenizerBase:
    """Return the run's tokenizer, with the template that it trained with.

    A run of 0.1.0 did not save whether its prompts were raw or had tools, so its first rows are read to tell.
    """
    stored = read_settings(run_dir / RUN_FILE)
    if run.text_prompts == "raw" and "text_prompts" not in stored:
        rows = min(_SAMPLED_ROWS, run.max_samples or _SAMPLED_ROWS)
        sample = {"max_samples": rows, "val_size": 0, "eval_dataset": []}
        # With a template of its own choice, such a run had no raw prompts.
        sample |= {"text_prompts": "template"} if stored["chat_template"].value else {}
        try:
            return prepare_data(run.model_copy(update=sample), None, revision).tokenizer
        except UserError as error:
            notice(f"This run's prompts are taken to have used its template, since its data cannot be read. {error}")
    return load_tokenizer(run, revision)
