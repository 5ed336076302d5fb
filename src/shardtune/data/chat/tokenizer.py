"""The model's tokenizer, with the chat template and the tokens that this run trains with."""

import json
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardtune.config.adapter_folder import adapter_folder
from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.data.chat.added import show_in_replies
from shardtune.data.chat.vocabularies import load_sentencepiece, load_tekken, needs_sentencepiece
from shardtune.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BUILT_IN_TEMPLATES = {path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.jinja"))}
DEFAULT_TEMPLATE, RAW_TEMPLATE = "plain", "none"
_BOS = "{{- bos_token }}"
TOKENIZER_FILES = [
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("tekken.json", "chat_template.*", "additional_chat_templates/*", "config.json", "generation_config.json"),
]


def _has_vocabulary(folder: Path) -> bool:
    patterns = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def tokenizer_folder(options: Options, revision: str | None = None) -> Path:
    """The folder that the tokenizer is read from, downloaded if need be."""
    if options.adapter and _has_vocabulary(folder := adapter_folder(options.adapter)):
        return folder
    return model_folder(options, revision)


def model_folder(options: Options, revision: str | None = None) -> Path:
    """The model's folder, of which only the tokenizer and the configuration need be present."""
    if not options.model:
        raise UserError("No model is given. Add --model with a hub name or a folder.")
    if Path(options.model).expanduser().is_dir():
        return Path(options.model).expanduser()
    return _download(options.model, revision or options.revision, options.trust_remote_code)


@cache
def _download(model: str, revision: str | None, with_code: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    from shardtune.config.hub_errors import download_error

    patterns = TOKENIZER_FILES + ["*.py"] * with_code
    try:
        with disable_progress_bars():
            return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        raise UserError(f"model {model}: {download_error(error, 'its tokenizer')}.") from error


def read_context_length(options: Options) -> int | None:
    """The context, if config.json states it: found without the seconds that importing Transformers takes."""
    config = _read_json(model_folder(options) / "config.json")
    if config.get("model_type") == "qwen":
        return config.get("seq_length")
    config = config.get("text_config") or config
    length = config.get("max_position_embeddings") or config.get("n_positions")
    return length if isinstance(length, int) and length > 0 else None


def template_text(value: str) -> str:
    """The Jinja text that `chat_template` stands for."""
    if "{{" in value or "{%" in value:
        return value
    try:
        path = BUILT_IN_TEMPLATES.get(value) or Path(value).expanduser()
        text = path.read_text("utf-8-sig")
        return json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except (OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"chat_template: {value!r} is not Jinja text, a built-in name ({', '.join(BUILT_IN_TEMPLATES)}) "
            f"or a readable template file ({error})."
        ) from error


def leading_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """What the tokenizer puts before any text: the BOS, if the model uses one."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return whole[: whole.index(bare[0])] if bare else []


def stop_tokens(tokenizer: "PreTrainedTokenizerBase", folder: Path) -> list[str]:
    """The tokens that end generation, the tokenizer's own EOS first."""
    ids = _read_json(folder / "generation_config.json").get("eos_token_id")
    added = {index: token for token, index in tokenizer.get_added_vocab().items()}
    others = [added.get(index) for index in (ids if isinstance(ids, list) else [ids])]
    return [token for token in dict.fromkeys([tokenizer.eos_token, *others]) if token]


def load_tokenizer(options: Options, revision: str | None = None) -> "PreTrainedTokenizerBase":
    folder = tokenizer_folder(options, revision)
    is_qwen1 = (folder / "qwen.tiktoken").is_file() and not (folder / "tokenizer.json").is_file()
    tokenizer = _load_qwen1(folder / "qwen.tiktoken") if is_qwen1 else _load(folder, options)
    if options.added_tokens:
        tokenizer.add_tokens(options.added_tokens, special_tokens=True)
    name = options.chat_template
    if name is None and not tokenizer.chat_template:
        if (folder / "chat_template.json").is_file():
            name = str(folder / "chat_template.json")
        else:
            name = "qwen" if is_qwen1 else DEFAULT_TEMPLATE
    if name is not None:
        _set_template(tokenizer, name)
    if options.added_tokens:
        show_in_replies(tokenizer, options.added_tokens, stop_tokens(tokenizer, folder))
    tokenizer.lacks_template = options.chat_template is None and name == DEFAULT_TEMPLATE
    return tokenizer


def as_trained(tokenizer: "PreTrainedTokenizerBase", summary: dict[str, Any]) -> "PreTrainedTokenizerBase":
    """The tokenizer that a run saves, given the summary of its training data.

    Whatever serves the run prompts it through this tokenizer's template, so raw prompts need one that adds nothing.
    """
    if "raw" in summary["traits"] and "template" not in summary["traits"]:
        _set_template(tokenizer, RAW_TEMPLATE)
    if spoken := sorted(set(summary["spoken_ids"]) - set(summary["stop_ids"])):
        show_in_replies(tokenizer, [tokenizer.added_tokens_decoder[index].content for index in spoken], [])
    if "tools" in summary["traits"]:
        # Saved in tokenizer_config.json, for the exports to write tools as they were trained.
        tokenizer.init_kwargs["trained_with_tools"] = True
    return tokenizer


def lacks_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether neither the model nor the options gave a template, so that the default stands in."""
    return getattr(tokenizer, "lacks_template", False)


def has_raw_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether the template joins text as it is: by `chat_template: none`, or as saved by a run on raw prompts."""
    return str(tokenizer.chat_template).removeprefix(_BOS) == template_text(RAW_TEMPLATE)


def _set_template(tokenizer: "PreTrainedTokenizerBase", name: str) -> None:
    tokenizer.chat_template = template_text(name)
    if name in BUILT_IN_TEMPLATES:
        _fit_built_in(tokenizer, name)


def _fit_built_in(tokenizer: "PreTrainedTokenizerBase", name: str) -> None:
    """Give a built-in template this model's BOS, and make generation stop where its turns end."""
    if "bos_token" not in tokenizer.chat_template and tokenizer.bos_token_id in leading_ids(tokenizer):
        tokenizer.chat_template = _BOS + tokenizer.chat_template
    for token in ("<|im_end|>", "<|eot_id|>"):
        if token in tokenizer.chat_template:
            if token in tokenizer.get_added_vocab():
                tokenizer.eos_token = token
            else:
                notice(f"The {name} template ends turns with {token}, which this model lacks: see --added_tokens.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON: {error}") from error


def _load(folder: Path, options: Options) -> "PreTrainedTokenizerBase":
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    if not _has_vocabulary(folder) and not (folder / "tokenizer_config.json").is_file():
        return _empty_tokenizer()
    settings, tekken = _read_json(folder / "tokenizer_config.json"), folder / "tekken.json"
    is_lone = not (folder / "tokenizer.json").is_file() and "auto_map" not in settings
    # Where mistral-common is installed, Transformers would give its tokenizer, which has no template and no offsets.
    hints: dict[str, Any] = {"mistral_format": False} if tekken.is_file() else {}
    config = _read_json(folder / "config.json")
    if str(config.get("model_type")) not in CONFIG_MAPPING and not (options.trust_remote_code and "auto_map" in config):
        # Transformers would read it as a generic config, which fails on RoPE settings such as Kimi K2's.
        hints["config"] = PreTrainedConfig()
    try:
        if is_lone and tekken.is_file():
            return load_tekken(tekken, settings)
        if is_lone and needs_sentencepiece(folder / "tokenizer.model"):
            return load_sentencepiece(folder / "tokenizer.model", settings)
        return AutoTokenizer.from_pretrained(os.fspath(folder), trust_remote_code=options.trust_remote_code, **hints)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise UserError(f"model: the tokenizer in {folder} cannot be loaded: {error}") from error


def _empty_tokenizer() -> "PreTrainedTokenizerBase":
    """For a model without tokenizer files, which can still train on `input_ids`. It saves nothing."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    class EmptyTokenizer(PreTrainedTokenizerFast):
        def save_pretrained(self, *_: Any, **__: Any) -> tuple[str, ...]:
            return ()

    return EmptyTokenizer(tokenizer_object=Tokenizer(models.BPE()))


def _load_qwen1(path: Path) -> "PreTrainedTokenizerBase":
    """First-generation Qwen's tokenizer, without the code in its repository."""
    from base64 import b64decode

    from tokenizers import normalizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    try:
        ranks = {
            b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().strip().splitlines())
        }
    except ValueError as error:
        raise UserError(f"{path}: not a tiktoken vocabulary ({error}). Download it again.") from error
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205))]
    converter = TikTokenConverter(str(path), pattern=PRETOKENIZE_REGEX, extra_special_tokens=special)
    # tiktoken's own reader keeps a copy by path, and would go on serving it after the file changed.
    converter.load_tiktoken_bpe = lambda _: ranks
    backend = converter.converted()
    backend.normalizer = normalizers.NFC()
    template = _read_json(path.with_name("tokenizer_config.json")).get("chat_template")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], pad_token=special[0], chat_template=template
    )
