"""A tokenizer's files, written so that they load wherever the base's do."""

import json
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from shardtune.base.hub import read_json_object
from shardtune.base.source import ModelSource
from shardtune.data.chat.tokenizer import leading_ids

# Transformers 5 writes only tokenizer.json. Slow tokenizers and llama.cpp's converter read these.
VOCABULARY_FILES = ("*.model", "vocab.json", "vocab.txt", "merges.txt")


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, source: ModelSource) -> None:
    """Write the tokenizer to `folder`, with the extra files and fields that older and other readers need."""
    if not tokenizer.save_pretrained(folder):
        return
    for origin in filter(Path.is_dir, (Path(tokenizer.name_or_path or folder), source.files.folder)):
        for path in (path for pattern in VOCABULARY_FILES for path in origin.glob(pattern)):
            if path.is_file() and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)
    config = read_json_object(folder / "tokenizer_config.json")
    # Transformers 4 has other names for these two.
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    # Left out, these would take each reader's own default.
    config["model_input_names"] = tokenizer.model_input_names
    config["add_bos_token"] = tokenizer.bos_token_id in leading_ids(tokenizer)
    config["add_eos_token"] = tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]
    config["added_tokens_decoder"] = {
        index: token.__getstate__() for index, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    # Ollama looks for the template only here.
    if templates := tokenizer.chat_template:
        is_named = isinstance(templates, dict)
        config["chat_template"] = (
            [{"name": name, "template": text} for name, text in templates.items()] if is_named else templates
        )
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
