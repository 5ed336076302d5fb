"""Account for the columns that no field took: as bookkeeping, as unused, or as too important to pass over."""

import re
from functools import lru_cache
from typing import Any, Literal

from shardtune.data.columns import FIELDS, INFERRED, fold
from shardtune.data.messages import MASK_KEYS, BadRow, read_flag
from shardtune.data.patterns import texts_in

Form = Literal["document", "exchange", "conversation", "tokens"]

# A column is known by its last word, so that `prompt_id` and `createdAt` need no entries.
_IDS = {"id", "uid", "uuid", "guid", "idx", "index", "hash"}
_BOOKKEEPING = _IDS | {
    *("source", "url", "uri", "link", "path", "file", "filename", "dataset", "subset", "split", "dump", "license"),
    *("author", "annotator", "model", "generator", "language", "lang", "version", "meta", "metadata"),
    *("date", "time", "timestamp", "at", "created", "updated", "year"),
    *("score", "scores", "rating", "ratings", "reward", "votes", "count", "length"),
}
_OTHER_BOOKKEEPING = re.compile(r"unnamed:_\d+|__index_level_\d+__|parallel_tool_calls|(score|num|n)_.*|id_.*")
# Remarks on a row, and replies other than the one trained. Neither was meant for the model to read.
_REMARKS = {"title", "note", "notes", "comment", "comments", "feedback", "critique", "reviewer", "tags"}
_REPLIES = {*FIELDS["completion"], "chosen", "rejected", "generation", "reference", "truth", "target"}
_REASONS = {*INFERRED["reasoning"], "explanation", "justification", "reason", "steps"}
# What a prompt may depend on, even if it is short.
_MATERIAL = {*FIELDS["prompt"], *FIELDS["input"], *INFERRED["passage"], *INFERRED["options"]}
_SHORT_MATERIAL = {"text", "sentence", "premise", "hypothesis", "content", "code", "schema", "table", "hint"}
_ANSWERS = {"label", "labels", "class", "sentiment", "intent", "emotion", "summary", "translation", "answers"}
_WORDS_OF_PROSE = 6
# Chinese and Japanese have no spaces, and about two characters a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")

_MENTIONS = {"url", "urls", "uri", "link", "links", "id", "meta", "metadata"}
_MEDIA_NAME = re.compile(
    r"(.+_)?(image|img|picture|photo|screenshot|video|audio)s?(_?(path|url|uri|file|filename|name|bytes|base64|id)s?)?(_?\d+)?"
)
_MEDIA_VALUE = re.compile(
    r"(?i)data:(image|audio|video)/.*|.{1,300}\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|webm|avi)"
)


@lru_cache(maxsize=4096)
def words_of(key: str) -> tuple[str, ...]:
    return tuple(fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key))).split("_"))


@lru_cache(maxsize=4096)
def is_bookkeeping(key: str) -> bool:
    return words_of(key)[-1] in _BOOKKEEPING or bool(_OTHER_BOOKKEEPING.fullmatch(fold(key)))


def is_source_text(key: str, value: Any, form: Form) -> bool:
    """`source` mostly says where a row is from, but may be the text to translate or summarize."""
    return form == "exchange" and fold(key) == "source" and _count_words([str(value)]) >= 2 * _WORDS_OF_PROSE


def _count_words(texts: list[str]) -> int:
    return len(_WORD.findall(" ".join(texts)[:2000]))


def is_id(key: str) -> bool:
    return words_of(key)[-1] in _IDS


def is_reason(key: str) -> bool:
    return not _REASONS.isdisjoint([fold(key), *words_of(key)])


def refuse_media(key: str, value: Any, form: Form) -> None:
    """A reply about a picture would be learned as a guess. A document only mentions its pictures' addresses."""
    words = words_of(key)
    if form == "tokens" or isinstance(value, bool) or (form == "document" and words[-1] in _MENTIONS):
        return
    is_named = _MEDIA_NAME.fullmatch("_".join(words)) and words[0] not in ("has", "num", "n")
    is_file = words[-1] not in ("source", *_REMARKS) and any(
        _MEDIA_VALUE.fullmatch(text[:400]) for _, text in texts_in(value)
    )
    # As the datasets library stores media, and as it decodes pictures.
    is_data = (isinstance(value, dict) and value.keys() & {"bytes", "sampling_rate"}) or hasattr(value, "getpixel")
    if is_named or is_file or is_data:
        raise media_error(key)


def media_error(key: str) -> BadRow:
    return BadRow(f"field {key!r} holds media. Only text can be trained: remove it if the text stands without it")


def could_matter(key: str, value: Any, form: Form, shown: list[str], is_alone: bool) -> bool:
    """Whether leaving this column out could change what is learned.

    `shown` are the texts that the row gives the model, its prompt first. `is_alone` says that the row has no other
    column left over, apart from ids.
    """
    name, words = fold(key), set(words_of(key))
    if name in MASK_KEYS:
        return isinstance(value, list) or read_flag(value) is False
    if form == "tokens" or words & _REMARKS:
        return False
    if form == "document" and (is_alone or words & (_ANSWERS | _REPLIES)):
        return not isinstance(value, str) or value != shown[0]
    if form == "conversation":
        # The question or prompt beside a conversation is what that was made from.
        fewest = 2 if name in _MATERIAL and name not in FIELDS["prompt"] else None
    elif {word.removesuffix("s") for word in words} & _REPLIES:
        fewest = None
    else:
        fewest = 2 if name in _MATERIAL | _SHORT_MATERIAL or is_reason(key) else _WORDS_OF_PROSE
    if fewest is None:
        return False
    # Text that the model is shown anyway, or the whole row as another trainer formatted it.
    texts = [text.strip() for _, text in texts_in(value)]
    new = [text for text in texts if not any(text in part for part in shown) and not (shown[0] and shown[0] in text)]
    return _count_words(new) >= fewest
