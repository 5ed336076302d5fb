"""Account for the columns that no field took: as bookkeeping, as unused, or as too important to pass over."""

import re
from functools import lru_cache
from typing import Any, Literal

from shardtune.data.rows.choices import answer_letter
from shardtune.data.rows.columns import FIELDS, INFERRED, fold
from shardtune.data.rows.messages import MASK_KEYS, BadRow, read_flag
from shardtune.data.rows.patterns import in_cell, texts_in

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
_REPLIES = {*FIELDS["completion"], "chosen", "rejected", "generation", "attempt", "truth", "target"}
# Whose remarks these are says that they are about the row: `reviewer_notes`, unlike `clinical_notes`.
_REMARKERS = {"reviewer", "review", "annotator", "editor", "judge", "grader", "internal", "human", "qa", "my"}
_VERDICTS = {"correct", "correctness", "good", "valid", "accepted", "approved", "preferred", "passed", "verdict"}
_GRADES = {"rating", "score", "vote", "thumbs", "feedback", "quality"}
_OPTIONS = {"options", "choices", "candidates", "alternatives", "possible"}
_REASONS = {*INFERRED["reasoning"], "explanation", "exp", "justification", "reason", "steps"}
# What a prompt may depend on, even if it is short.
_MATERIAL = {*FIELDS["prompt"], *FIELDS["input"], *INFERRED["passage"], *INFERRED["options"]}
_SHORT_MATERIAL = {"text", "sentence", "premise", "hypothesis", "content", "code", "schema", "table", "hint"}
_SHORTEST_MATERIAL = {"text", "sentence", "input", "premise", "hypothesis"}
# Bookkeeping that may hold the thing itself rather than its address, or be what a text is classed by.
_ADDRESSES = {"source", "file", "url", "uri", "link", "path"}
_CLASSES = {"rating", "score", "language", "lang", "author"}
_ANSWERS = {"label", "labels", "class", "sentiment", "intent", "emotion", "summary", "translation", "answers"}
_WORDS_OF_PROSE = 6
# Chinese and Japanese have no spaces, and about two characters a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")

_MENTIONS = {"url", "urls", "uri", "link", "links", "id", "meta", "metadata"}
_MEDIA_NAME = re.compile(
    r"(.+_)?(image|img|picture|photo|screenshot|video|audio)s?(_?(path|url|uri|file|filename|name|bytes|base64|id)s?)?(_?\d+)?"
)
_MEDIA_VALUE = re.compile(
    r"(?i)data:(image|audio|video)/.*|.{1,300}\.(png|jpe?g|gif|webp|bmp|tiff?|hei[cf]|avif|svg|jfif|dcm"
    r"|wav|mp3|flac|ogg|opus|aac|m4a|mp4|mov|webm|avi|mkv)([?#]\S*)?"
)


@lru_cache(maxsize=4096)
def words_of(key: str) -> tuple[str, ...]:
    """Return the words of a column's name, in lower case: `createdAt` has "created" and "at"."""
    return tuple(fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key))).split("_"))


@lru_cache(maxsize=4096)
def is_bookkeeping(key: str) -> bool:
    """Return whether a column's name says that it is about the row, as an id, a source or a date is."""
    return words_of(key)[-1] in _BOOKKEEPING or bool(_OTHER_BOOKKEEPING.fullmatch(fold(key)))


def is_content(key: str, value: Any, form: Form) -> bool:
    """Return whether a column with a bookkeeping name holds more: `source` may be the text to translate."""
    if form == "exchange" and words_of(key)[-1] in _ADDRESSES and isinstance(value, str):
        # A citation has words too, but mostly an address as well.
        return _count_words([value]) >= _WORDS_OF_PROSE * (2 if "://" in value else 1)
    return form in ("exchange", "conversation") and is_verdict(key, value)


def may_be_class(key: str) -> bool:
    """Return whether a bookkeeping column, such as `rating`, may be what a text is to be classed by."""
    return words_of(key)[-1] in _CLASSES


def is_verdict(key: str, value: Any) -> bool:
    """Return whether the column may say that the reply is not to be trained."""
    if fold(key) in MASK_KEYS:
        return isinstance(value, list) or read_flag(value) is False
    last = words_of(key)[-1]
    # A score of 0 is on a scale that is not known.
    is_graded = last in _GRADES and isinstance(value, str) and value[:1].isalpha()
    return (last in _VERDICTS or is_graded) and read_flag(value) is False


def is_material(key: str) -> bool:
    """Return whether a column's name says that the prompt may depend on it."""
    return words_of(key)[-1] in _MATERIAL | _SHORT_MATERIAL or bool(re.fullmatch(r"(sentence|text)_?\d", fold(key)))


def is_options(key: str, value: Any, reply: Any) -> bool:
    """Return whether the column is a list that the reply may choose from."""
    value, words = in_cell(value), set(words_of(key))
    if not isinstance(value, list) or len(value) < 2 or not all(isinstance(one, str) for one in value):
        return False
    return bool(words & _OPTIONS) or (answer_letter(reply) is not None and not words & _REMARKS)


def _count_words(texts: list[str]) -> int:
    return len(_WORD.findall(" ".join(texts)[:2000]))


def is_id(key: str) -> bool:
    return words_of(key)[-1] in _IDS


def is_reason(key: str) -> bool:
    """Return whether a column's name says that it holds reasoning or an explanation."""
    return not _REASONS.isdisjoint([fold(key), *words_of(key)])


def refuse_media(key: str, value: Any, form: Form) -> None:
    """Raise `BadRow` if the column holds or names a picture, a sound or a video.

    A reply about a picture would be learned as a guess. A document only mentions its pictures' addresses.
    """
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


def _is_subject(words: set[str], prompt: str) -> bool:
    """Return whether what is named like a remark may be what the prompt is about."""
    stems = "|".join(word.removesuffix("s") for word in words & _REMARKS)
    if re.search(rf"(?i)\b(this|these|following|given) (\w+ )?({stems})", prompt):
        return True
    is_bare_order = 0 < _count_words([prompt]) <= 3 and not prompt.endswith(("?", "\uff1f"))
    return not words & _REMARKERS and (is_bare_order or bool(words - _REMARKS))


def _fewest_words(key: str, value: Any, form: Form, shown: list[str]) -> int | None:
    """Return how many words that the model is not shown make a column matter. None if no number does."""
    name, words = fold(key), set(words_of(key))
    if words & _REMARKS:
        return _WORDS_OF_PROSE if form == "exchange" and _is_subject(words, shown[0]) else None
    if {word.removesuffix("s") for word in words} & _REPLIES and words_of(key)[-1] not in _MATERIAL:
        return None
    if form == "conversation":
        # The question or prompt beside a conversation is what that was made from.
        if words_of(key)[-1] in FIELDS["prompt"] or is_reason(key):
            return None
        if name in _MATERIAL:
            return 2
        is_prose = all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
        return _WORDS_OF_PROSE if is_prose and not isinstance(in_cell(value), dict) else None
    # A single word may be the input of an instruction that has no other.
    if form == "exchange" and name in _SHORTEST_MATERIAL and shown[0] in map(str.strip, shown[1:]):
        return 1
    return 2 if is_material(key) or is_reason(key) else _WORDS_OF_PROSE


def could_matter(key: str, value: Any, form: Form, shown: list[str], reply: Any, is_alone: bool) -> bool:
    """Return whether leaving this column out could change what is learned.

    `shown` are the texts that the row gives the model, its prompt first. `is_alone` says that the row has no other
    column left over, apart from ids.
    """
    words = set(words_of(key))
    if fold(key) in MASK_KEYS or (form in ("exchange", "conversation") and is_verdict(key, value)):
        return is_verdict(key, value)
    if form == "tokens":
        return False
    if form == "document" and not words & _REMARKS and (is_alone or words & (_ANSWERS | _REPLIES)):
        return not isinstance(value, str) or value != shown[0]
    fewest = 1 if form == "exchange" and is_options(key, value, reply) else _fewest_words(key, value, form, shown)
    if fewest is None:
        return False
    # Text that the model is shown anyway, or the whole row as another trainer formatted it.
    texts = [text.strip() for _, text in texts_in(value)]
    new = [text for text in texts if not any(text in part for part in shown) and not (shown[0] and shown[0] in text)]
    if form == "conversation":
        new = [text for text in new if not all(part.strip() in text for part in shown)]
    return _count_words(new) >= fewest
