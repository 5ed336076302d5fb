"""Tokens that a run adds to the vocabulary. Servers hide special tokens, so only the markers of turns are special."""

from collections import Counter
from datetime import datetime
from typing import Any

from shardtune.data.chat.template import PROBE, REPLY, USER, ChatTemplate, probe_calls

# Servers look for these in a reply, so they must reach them as text.
_PARSED_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>"}


def hidden_ids(template: ChatTemplate) -> list[int]:
    """Return the special tokens for which the template has no use, such as reserved ones.

    Data may use them as words.
    """
    text = str(template.tokenizer.chat_template)
    special = {
        index: token.content for index, token in template.tokenizer.added_tokens_decoder.items() if token.special
    }
    return [index for index, token in special.items() if token not in text and token not in template.stop_tokens]


def show_in_replies(tokenizer: Any, tokens: list[str], stop_tokens: list[str]) -> None:
    """Make these tokens ordinary ones, unless the template writes them or the tokenizer gives them a role."""
    from tokenizers import AddedToken

    template = ChatTemplate(tokenizer, stop_tokens, datetime.now(), Counter())
    system, result = ({"role": role, "content": PROBE} for role in ("system", "tool"))
    trials = ([USER, REPLY], [system, USER, REPLY, USER], [USER, probe_calls("f"), result])
    written = "".join(template.try_render(turns, prompt=turns[-1] is not REPLY) for turns in trials)
    roles = {*stop_tokens, *tokenizer.special_tokens_map.values()}
    # A word such as "user" may stand in the template without being one of its markers.
    markers = {token for token in tokens if token in written and not token.isalnum()} - _PARSED_TAGS
    words = set(tokens) - markers - roles
    ordinary = [
        AddedToken(
            token.content,
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
            special=False,
        )
        for token in tokenizer.added_tokens_decoder.values()
        if token.special and token.content in words
    ]
    if not ordinary:
        return
    tokenizer._extra_special_tokens = [token for token in tokenizer._extra_special_tokens if str(token) not in words]
    tokenizer.add_tokens(ordinary)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # The tokenizers library goes on skipping a token that once was special, until it is loaded again.
        backend.__setstate__(backend.__getstate__())
