"""Text to token ids. Where a tokenizer is known never to merge across a space, each word is tokenized once."""

import json
import re
from collections.abc import Callable
from functools import reduce
from operator import iadd
from typing import Any

Tokenize = Callable[[str], list[int]]

# Cuts before each space that follows a visible character.
_WORDS = re.compile(r"(?s).[^ ]*(?:(?<=\s) [^ ]*)*")
_MOST_WORDS, _LONGEST_WORD = 2**17, 48
# Llama 3's and Qwen's. Like GPT-2's, they start a piece at each such space, and never look back.
_SAFE_PATTERNS = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
}


class _WordCache(dict[str, list[int]]):
    def __init__(self, tokenize: Tokenize) -> None:
        self._tokenize = tokenize

    def __missing__(self, word: str) -> list[int]:
        ids = self._tokenize(word)
        if len(word) <= _LONGEST_WORD:
            if len(self) >= _MOST_WORDS:
                self.clear()
            self[word] = ids
        return ids

    def tokenize(self, text: str) -> list[int]:
        return reduce(iadd, map(self.__getitem__, _WORDS.findall(text)), [])


def _steps(component: Any) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return state.get("pretokenizers", state.get("normalizers", [state]))


def splits_at_spaces(backend: Any) -> bool:
    splits = False
    for step in _steps(backend.pre_tokenizer):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            splits |= step["use_regex"]
        elif step["type"] == "Split" and step["pattern"].get("Regex") in _SAFE_PATTERNS:
            splits |= step["behavior"] == "Isolated"
        elif step["type"] != "Digits":
            return False
    added = backend.get_added_tokens_decoder().values()
    return (
        splits
        and all(step["type"] == "NFC" for step in _steps(backend.normalizer))
        and not any(token.rstrip or token.single_word or " " in token.content for token in added)
        and not getattr(backend.model, "dropout", None)
    )


def make_tokenize(tokenizer: Any) -> Tokenize:
    """A function that gives what `tokenizer.encode(text, add_special_tokens=False)` does."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return lambda text: tokenizer.encode(text, add_special_tokens=False)
    # tokenizer.json may carry the settings of whoever saved it.
    backend.no_truncation()
    backend.no_padding()

    def tokenize(text: str) -> list[int]:
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    return _WordCache(tokenize).tokenize if splits_at_spaces(backend) else tokenize
