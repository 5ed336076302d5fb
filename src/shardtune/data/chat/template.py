"""Find each reply, and the prompt that inference would give it, in the output of an unedited chat template."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from shardtune.data.rows.forms import Chat
from shardtune.data.rows.messages import BadRow, Message, shared_start
from shardtune.errors import UserError

# Text that alternates between untrained and trained, starting and ending with untrained.
Segments = list[str]

# Stand-ins for text, to see where a template puts it. No template trims or escapes them.
ASKED, ANSWERED, PROBE = "Zq0asked0qZ", "Zq1answered1qZ", "Zq2probe2qZ"
USER: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": ANSWERED}
_DISGUISE = f"<{PROBE}"
_FEW_REPLIES, _GROWTH_BETWEEN_CHECKS = 8, 1.2
_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


def probe_calls(*names: str) -> Message:
    """Return a reply that calls these functions, to see how a template writes calls."""
    calls = [{"type": "function", "function": {"name": name, "arguments": {"key": PROBE}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _disguise_think_tags(content: str, closing_too: bool) -> str:
    """Hide all think tags but the pair that encloses the reasoning, since templates cut a reply at them."""

    def disguised(text: str) -> str:
        return re.sub(r"<(?=/?think>)", _DISGUISE, text)

    rest = re.sub(r"^\s*<think>", "", content)
    opening = content.removesuffix(rest)
    reasoning, closing, answer = rest.partition("</think>")
    if closing_too or (not opening and "<think>" in reasoning):
        return opening + disguised(rest)
    return opening + disguised(reasoning) + closing + disguised(answer)


class TurnEnding(NamedTuple):
    """What a template writes after the text of a last reply."""

    # Up to and including the end-of-turn token, as in `<|im_end|>`.
    closing: str
    # What follows that and is not trained, such as a newline.
    separator: str
    # The stop token that we add, if the template writes none.
    added_stop: str


class ChatTemplate:
    """A tokenizer's chat template, and what trial conversations show about it.

    `stop_tokens` are the tokens that end generation, the tokenizer's EOS first.
    """

    def __init__(self, tokenizer: Any, stop_tokens: list[str], now: datetime, notes: Counter[str]) -> None:
        self.tokenizer, self.stop_tokens, self.notes = tokenizer, stop_tokens, notes
        # One moment for all rows: a date that changed between two renderings would look like a rewritten turn.
        self._variables = {**tokenizer.special_tokens_map, "documents": None, "strftime_now": now.strftime}
        self._compiled: dict[bool, Any] = {}
        # Templates of multimodal models may read a turn's content only as a list of parts.
        self._wants_parts: bool | None = None

    def _compile(self, with_tools: bool) -> Callable[[dict[str, Any]], str]:
        from jinja2 import TemplateSyntaxError

        from shardtune.data.chat.sandbox import LimitedTemplate

        try:
            return LimitedTemplate(self.tokenizer.get_chat_template(tools=[] if with_tools else None)).render
        except TemplateSyntaxError as error:
            raise UserError(f"chat_template: line {error.lineno} is not valid Jinja: {error.message}") from None

    def render(self, messages: list[Message], chat: Chat | None = None, prompt: bool = False) -> str:
        """Return the text of `messages`, with the tools and variables of `chat`, and with `prompt` the next reply's
        header.

        Raises `BadRow` if the template refuses them.
        """
        tools = (chat.tools or None) if chat else None
        if bool(tools) not in self._compiled:
            self._compiled[bool(tools)] = self._compile(bool(tools))
        if self._wants_parts is None:
            self._wants_parts = False
            self._wants_parts = ANSWERED not in self.try_render([USER, REPLY])
        if self._wants_parts:
            messages = [turn | {"content": [{"type": "text", "text": turn.get("content") or ""}]} for turn in messages]
        variables = self._variables | chat.variables if chat and chat.variables else self._variables
        try:
            return self._compiled[bool(tools)](
                {**variables, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
            )
        except UserError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            roles = ", ".join(message["role"] for message in messages[:12])
            raise BadRow(f"the chat template refuses the turns ({roles}): {str(error).rstrip('.')}") from None

    def try_render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Return the text of a trial conversation, or nothing if the template refuses it."""
        try:
            return self.render(messages, Chat(messages, tools or [], {}), prompt)
        except BadRow:
            return ""

    @cached_property
    def ending(self) -> TurnEnding:
        """What the template writes after a last reply."""
        _, found, trailer = self.render([USER, REPLY]).rpartition(ANSWERED)
        if not found:
            raise UserError("chat_template: the template does not show the assistant's reply. Give another one.")
        between = self.try_render([USER, REPLY, USER], prompt=True).partition(ANSWERED)[2].partition(ASKED)[0]
        # An EOS that only closes the whole conversation, as in Phi-3, is not the end of a turn.
        every_turn = shared_start(trailer, between)
        added = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in trailer]
        markers = "|".join([*map(re.escape, sorted(added, key=len, reverse=True)), _MARKER])
        stops = [every_turn.index(token) + len(token) for token in self.stop_tokens if token in every_turn]
        if marker := re.search(markers, trailer):
            # Some close the reply and then the turn.
            closers = re.match(r"(?i)(<\W*(end|eot)[^<>\s]*>)*", every_turn[marker.end() :])
            end = min(stops, default=marker.end() + (closers.end() if closers else 0))
            return TurnEnding(trailer[:end], trailer[end:], "")
        if not self.stop_tokens:
            raise UserError("chat_template: neither the template nor the tokenizer has a token that ends a reply.")
        # GLM stops on the next turn's header. Other templates leave the EOS to the model.
        return TurnEnding(trailer.rstrip(), trailer[len(trailer.rstrip()) :], self._stop_at_start(between))

    def _stop_at_start(self, following: str) -> str:
        return next((token for token in self.stop_tokens if following.startswith(token)), self.stop_tokens[0])

    @cached_property
    def _hides_reasoning(self) -> bool:
        """Whether even the last reply loses its reasoning, as with DeepSeek-R1."""
        return PROBE not in self.try_render([USER, REPLY | {"content": f"<think>\n{PROBE}\n</think>\n\n{ANSWERED}"}])

    def unwritten_call_ending(self, in_style: Callable[[Message], Message]) -> str:
        """Return the token that stops a call in a template without one, or what DeepSeek-R1's forgets after a lone
        call.
        """
        if self.ending.added_stop:
            call = [USER, in_style(probe_calls("f"))]
            answered = self.try_render([*call, {"role": "tool", "content": ANSWERED}], prompt=True)
            return self._stop_at_start(answered.removeprefix(self.try_render(call)))
        one, two = (
            self.try_render([USER, in_style(probe_calls(*names))])
            .rpartition(PROBE)[2]
            .removesuffix(self.ending.separator)
            for names in (["f"], ["f", "g"])
        )
        return two.removeprefix(one) if two.startswith(one) and two.endswith(self.ending.closing) else ""

    def sequences(
        self, chat: Chat, replies: list[int], call_ending: str, is_too_long: Callable[[str], bool]
    ) -> Iterator[Segments]:
        """Yield the text of the replies at the indices `replies`, each after the prompt that inference would give it.

        Replies share a sequence as long as the earlier text is the start of the next prompt. Each prompt is rendered
        whole, so a long conversation stops at the reply before which the text `is_too_long`.
        """
        sequence: Segments = []
        written, checked, last_prompt = "", 0, ""
        closing, separator, stop = self.ending
        for number, index in enumerate(replies, 1):
            prompt, reply = self._prompt_and_reply(chat, index)
            is_call = "tool_calls" in chat.messages[index]
            body = reply.removesuffix(separator)
            if stop:
                body, after = body + (call_ending if is_call else stop), ""
            else:
                body = body.rstrip()
                after = reply[len(body) :]
                body += call_ending if is_call and not body.endswith(closing) else ""
            if sequence and prompt.startswith(written):
                sequence[-1:] = [prompt[len(written) :], body, after]
            else:
                yield from filter(None, [sequence])
                sequence = [prompt, body, after]
            written = prompt + body
            if len(replies) - number > _FEW_REPLIES and len(prompt) > checked * _GROWTH_BETWEEN_CHECKS:
                checked = len(prompt)
                last_prompt = last_prompt or self.render(chat.messages[: replies[-1]], chat, True)
                # A template may shorten its prompts again. What the last one still starts with is there to stay.
                if is_too_long(shared_start(prompt, last_prompt)):
                    self.notes["more replies lie beyond max_length, and are left out"] += len(replies) - number
                    break
        yield from filter(None, [sequence])

    def _prompt_and_reply(self, chat: Chat, index: int) -> tuple[str, str]:
        """Return the prompt for the reply at `index`, and the reply's text after it."""
        context, message = chat.messages[:index], chat.messages[index]
        content = message.get("content") or ""
        if "</think>" in content:
            message = message | {"content": _disguise_think_tags(content, self._hides_reasoning)}
        # Many templates cannot render an empty conversation, so a greeting's prompt is what precedes its text.
        prompt = self.render(context, chat, True) if context else self.render([REPLY], chat).partition(ANSWERED)[0]
        whole = self.render([*context, message], chat)
        if context and not whole.startswith(prompt) and ("</think>" in content or "reasoning_content" in message):
            # Where thinking is off by default, a reply that reasons is served with it on.
            thinking = replace(chat, variables={"enable_thinking": True, "thinking": True} | chat.variables)
            if (switched := self.render(context, thinking, True)) != prompt:
                chat, prompt, whole = thinking, switched, self.render([*context, message], thinking)
        reply = whole[len(prompt) :] if whole.startswith(prompt) else self._reply_alone(chat, message)
        reply = reply.replace(_DISGUISE, "<")
        opened = prompt[-12:].rstrip().endswith("<think>")
        # Reasoning for which the template has no place. Later prompts will lack it, as they do at inference.
        if thought := message.get("thought"):
            self.notes["replies have reasoning, for which the template has no field: it is put in <think> tags"] += 1
            opening = "<think>\n" if not opened else "" if prompt.endswith("\n") else "\n"
            reply = f"{opening}{thought.strip()}\n</think>\n\n{reply}"
        elif opened and "</think>" not in reply:
            self.notes["replies have no reasoning, though the template's prompt opens a <think> block"] += 1
        return prompt, reply

    def _reply_alone(self, chat: Chat, message: Message) -> str:
        """Return a reply's text, for a template whose prompt is not the start of the finished conversation."""
        context = [chat.messages[0], USER] if chat.messages[0]["role"] == "system" else [USER]
        opening = self.render(context, chat, True).partition(ASKED)[2]
        reply = self.render([*context, message], chat).partition(ASKED)[2]
        if reply.startswith(opening):
            return reply[len(opening) :]
        header = shared_start(opening, self.render([*context, REPLY], chat).partition(ASKED)[2])
        header = re.sub(r"<[^<>\s]*$", "", header)
        reply = reply[len(re.sub(r"<[^<>\s]*$", "", shared_start(header, reply))) :]
        # The prompt may already hold the reply's first words, such as <think>.
        given = opening[len(header) :].strip()
        return reply.lstrip().removeprefix(given).lstrip("\n") if given and reply.lstrip().startswith(given) else reply
