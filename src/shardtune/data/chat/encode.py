"""Records to tokens. A token is held as its id where it is trained, and as `~id`, which is negative, where not."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from operator import invert
from typing import Any

import numpy as np

from shardtune.config.options import Options
from shardtune.data.chat.rewriting import ChatRewriter
from shardtune.data.chat.template import ChatTemplate, Segments
from shardtune.data.chat.tokenizer import DEFAULT_TEMPLATE, lacks_template, leading_ids
from shardtune.data.example import IGNORED
from shardtune.data.rows.forms import Chat, Text, Tokens
from shardtune.data.rows.messages import BadRow, Message, as_text, shared_start, wrong

# A text that is cut in the middle of a word may end in more tokens than the whole word has.
_TOKENS_AT_A_SEAM = 16


def make_tokenize(tokenizer: Any) -> Callable[[str], list[int]]:
    """Return a function that gives what `tokenizer.encode(text, add_special_tokens=False)` does, but faster."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return lambda text: tokenizer.encode(text, add_special_tokens=False)
    # tokenizer.json may carry the settings of whoever saved it.
    backend.no_truncation()
    backend.no_padding()
    # Only the batch method can leave out the tokens' offsets.
    return lambda text: backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


class Encoder:
    """Turns conversations, texts and ready-made tokens into sequences of signed tokens."""

    def __init__(self, tokenizer: Any, stop_tokens: list[str], options: Options, now: datetime) -> None:
        self.tokenizer, self.train_separators = tokenizer, options.train_separators
        self.notes: Counter[str] = Counter()
        self.train_on = "last_reply" if options.objective_traits.is_preference else options.train_on
        self.template = ChatTemplate(tokenizer, stop_tokens, now, self.notes)
        self.rewriter = ChatRewriter(self.template)
        self.leading_ids = leading_ids(tokenizer)
        self._by_default_template = lacks_template(tokenizer)
        self.stop_ids: set[int] = set()
        self._added_ids = set(tokenizer.get_added_vocab().values())
        self._eos, self._eos_id = tokenizer.eos_token or "", tokenizer.eos_token_id
        self._tokenize = make_tokenize(tokenizer)
        self._short_ids = lru_cache(maxsize=1024)(self._ids)

    def _ids(self, text: str) -> list[int]:
        try:
            return self._tokenize(text)
        except TypeError:
            as_text(text, "tools or tool_calls")
            raise

    def encode(self, item: Chat | Text | Tokens, limit: int | None) -> Iterable[np.ndarray]:
        """Return the item's sequences: several if the template rewrites earlier turns, none if no reply is to be
        trained.

        Replies that start beyond `limit` tokens may be left out.
        """
        if isinstance(item, Tokens):
            return [_encode_tokens(item)]
        if not self._short_ids("a"):
            raise BadRow("the row is text, but the model's folder has no tokenizer. Copy its tokenizer.json there")
        if isinstance(item, Text):
            return [self._encode_text(item)]

        def is_too_long(text: str) -> bool:
            return limit is not None and len(self._ids(text)) > limit + _TOKENS_AT_A_SEAM

        return self._encode_chat(item, is_too_long)

    def _encode_chat(self, chat: Chat, is_too_long: Callable[[str], bool]) -> Iterator[np.ndarray]:
        if self._by_default_template:
            self.notes[f"rows use the built-in template {DEFAULT_TEMPLATE!r}, since the model has none"] += 1
        chat = self.rewriter.adapt(chat)
        if self.train_on == "all" or (self.train_on == "completion" and not chat.has_completion):
            closing, _, stop = self.template.ending
            self._note_stop(self._short_ids(closing) if not stop else [])
            whole = self.template.render(chat.messages, chat)
            if any(_reasoning(message) not in whole for message in chat.messages):
                self.notes["rows lose reasoning that the template leaves out (--train_on replies keeps it)"] += 1
            yield np.array(self._ids(whole), np.int32)
            return
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        turns = turns[-1:] if self.train_on == "last_reply" else turns
        replies = [index for index in turns if chat.messages[index].get("weight", 1)]
        if any(not chat.messages[i].get("content") and "tool_calls" not in chat.messages[i] for i in replies):
            self.notes["rows have an empty reply, which teaches the model to say nothing"] += 1
        for number, segments in enumerate(
            self.template.sequences(chat, replies, self.rewriter.call_ending, is_too_long)
        ):
            if number == 1:
                self.notes["rows became several examples, since the template rewrites earlier turns"] += 1
            yield self._encode_segments(segments)

    def _encode_segments(self, segments: Segments) -> np.ndarray:
        """Return the signed tokens of text that alternates between untrained and trained."""
        tokens: list[int] = []
        before = ""
        for index, text in enumerate(segments):
            if self.train_separators and index and not index % 2:
                separator = shared_start(text, self.template.ending.separator)
                tokens += self._continue(before, separator)
                before, text = before + separator, text[len(separator) :]
            ids = self._continue(before, text)
            if index % 2:
                tokens += ids
                if not self._note_stop(ids):
                    self.notes["replies end in text that is not a token, so generation will not stop there"] += 1
            else:
                tokens += map(invert, ids)
            before = text or before
        return np.array(tokens, np.int32)

    def _note_stop(self, ids: list[int]) -> bool:
        """Remember the last id as one that ends a reply, if it is an added token, and return whether it is."""
        is_token = bool(ids) and ids[-1] in self._added_ids
        if is_token:
            self.stop_ids.add(ids[-1])
        return is_token

    def _continue(self, before: str, text: str) -> list[int]:
        """Return the tokens of `text` as they come after `before`, whose own tokens must not change.

        Encoded alone, the text could gain a leading space; encoded together, the two could merge at the seam.
        """
        if not before or not text:
            return self._ids(text) if text else []
        tail = before[-32:]
        tail = tail[max(tail.rfind("<"), tail.rfind("["), 0) :]
        encode = self._short_ids if len(text) < 32 else self._ids
        for anchor in (tail, "0", "\n"):
            known, ids = self._short_ids(anchor), encode(anchor + text)
            if ids[: len(known)] == known:
                return ids[len(known) :]
        return self._ids(text)

    def _with_leading(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.leading_ids)] == self.leading_ids else self.leading_ids + ids

    def _encode_text(self, text: Text) -> np.ndarray:
        ids = self._with_leading(self._ids((text.prompt or "") + text.completion))
        if self._eos_id is not None:
            self.stop_ids.add(self._eos_id)
            ids = ids if text.completion.endswith(self._eos) else [*ids, self._eos_id]
        tokens = np.array(ids, np.int32)
        if text.prompt is not None and self.train_on != "all":
            # As in TRL, a token that spans the seam belongs to the completion.
            prompt = self._with_leading(self._ids(text.prompt))
            shared = next((i for i, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(prompt))
            tokens[:shared] = ~tokens[:shared]
        return tokens


def _reasoning(message: Message) -> str:
    inline = (message.get("content") or "").rpartition("</think>")[0].strip().removeprefix("<think>")
    return message.get("reasoning_content", inline).strip()


def _integers(values: list[Any], field: str, length: int) -> np.ndarray:
    if (
        not set(map(type, values)) <= {int, bool}
        or not -(2**31) < min(values, default=0) <= max(values, default=0) < 2**31
    ):
        raise wrong(field, values, "a list of whole numbers below 2**31")
    if len(values) != length:
        raise BadRow(f"field {field!r} has {len(values)} values for {length} tokens")
    return np.array(values, np.int32)


def _encode_tokens(item: Tokens) -> np.ndarray:
    """Check a row of ready-made tokens, and return them signed by its labels or masks, without padding."""
    ids = _integers(item.input_ids, "input_ids", len(item.input_ids))
    if ids.min() < 0:
        raise BadRow(f"field 'input_ids' holds {ids.min()}, which is not a token id")
    masks = {name: _integers(mask, name, len(ids)) != 0 for name, mask in item.masks.items()}
    present = masks.pop("attention_mask", np.ones(len(ids), bool))
    if item.labels is None:
        trained = np.logical_and.reduce([present, *masks.values()])
    else:
        labels = _integers(item.labels, "labels", len(ids))
        trained = labels != IGNORED
        if (differing := np.flatnonzero(trained & present & (labels != ids))).size:
            at = differing[0]
            raise BadRow(
                f"field 'labels' holds {labels[at]} at position {at}, where the token is {ids[at]}. "
                f"A label is its own token or {IGNORED}: do not shift them"
            )
    return np.where(trained, ids, ~ids)[present]
