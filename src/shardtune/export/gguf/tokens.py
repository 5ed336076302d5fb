"""A Transformers tokenizer as llama.cpp's vocabulary."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType

from shardtune.data.chat.prompts import Prompts
from shardtune.data.chat.template import USER
from shardtune.errors import UserError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp does not read a tokenizer's rules for splitting text: it knows them by name.
_PRE_TOKENIZERS = {
    (): "gpt-2",
    ("Digits",): "smollm",
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "tekken",
}


@dataclass(frozen=True)
class Vocabulary:
    """What a GGUF file must know of the run's tokenizer and prompts."""

    prompts: Prompts
    templates: str | dict[str, str]
    stop_ids: list[int]
    # Tokens that the run added or trained. Servers hide special tokens, and must show these.
    trained_ids: set[int]


def add_tokenizer(writer: GGUFWriter, vocabulary: Vocabulary, size: int) -> None:
    """Add `size` tokens, the merges, the special ids and the chat template to a GGUF file's header."""
    prompts, stop_ids = vocabulary.prompts, vocabulary.stop_ids
    tokenizer = prompts.tokenizer
    if not tokenizer.is_fast:
        raise _unsupported("has no tokenizer.json")
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    model = description["model"]
    if model["type"] != "BPE":
        raise _unsupported("is not a byte-pair encoding")
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    types = [TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(size)]
    for added in description["added_tokens"]:
        if added["id"] < size:
            is_hidden = added["id"] in stop_ids or (added["special"] and added["id"] not in vocabulary.trained_ids)
            types[added["id"]] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if model.get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        # SentencePiece merges the pair whose result scores highest.
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([scores.get(token, -float(len(merges))) for token in tokens])
        writer.add_add_space_prefix(_adds_space(prompts))
        types = [
            TokenType.BYTE if re.fullmatch("<0x..>", token) else kind for token, kind in zip(tokens, types, strict=True)
        ]
        if tokenizer.unk_token_id is not None:
            types[tokenizer.unk_token_id] = TokenType.UNKNOWN
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(description["pre_tokenizer"] or {}))
        # llama.cpp refuses a vocabulary without merges, and this one can never apply.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["<none> <none>"])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    special = {
        writer.add_bos_token_id: tokenizer.bos_token_id,
        writer.add_unk_token_id: tokenizer.unk_token_id,
        writer.add_pad_token_id: tokenizer.pad_token_id,
    }
    special |= zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stop_ids, strict=False)
    for add, index in special.items():
        if index is not None and index < size:
            add(index)
    writer.add_add_bos_token(prompts.adds_bos)
    writer.add_add_eos_token(False)
    if isinstance(templates := vocabulary.templates, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
    else:
        writer.add_chat_template(templates)


def _adds_space(prompts: Prompts) -> bool:
    """Return whether the first text of a conversation gets SentencePiece's leading space."""
    tokenizer, prompt = prompts.tokenizer, prompts.try_text([USER])
    opening = next((token for token in tokenizer.get_added_vocab() if prompt.startswith(token)), "")
    return any(token.startswith("▁") for token in tokenizer.tokenize(opening + "a"))


def _pre_tokenizer_name(description: dict[str, Any]) -> str:
    steps = description.get("pretokenizers", [description])
    if steps[-1].get("type") == "ByteLevel" and not steps[-1].get("add_prefix_space"):
        rules = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps[:-1])
        if rules in _PRE_TOKENIZERS:
            return _PRE_TOKENIZERS[rules]
    raise _unsupported("splits text by rules that shardtune has no llama.cpp name for")


def _unsupported(reason: str) -> UserError:
    return UserError(
        f"--format gguf: this model's tokenizer {reason}. "
        "Export it as merged, and convert that folder with llama.cpp's convert_hf_to_gguf.py."
    )
