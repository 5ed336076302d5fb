"""A conversation's prompt, as training wrote it."""

from collections import Counter
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase

from shardtune.data.chat.rewriting import ChatRewriter
from shardtune.data.chat.template import USER, ChatTemplate
from shardtune.data.chat.tokenizer import leading_ids
from shardtune.data.rows.forms import Chat
from shardtune.data.rows.messages import BadRow, Message


class Prompts:
    """Writes a conversation's prompt as training did.

    More than the chat template: training also rewrites the turns and tools that the template cannot show.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, system_prompt: str | None, now: datetime | None = None
    ) -> None:
        self.tokenizer, self.system_prompt = tokenizer, system_prompt
        self._template = ChatTemplate(tokenizer, [tokenizer.eos_token or ""], now or datetime.now(), Counter())
        self._rewriter = ChatRewriter(self._template)

    @property
    def used_tools(self) -> bool:
        """Whether the run trained on tool lists, calls or results."""
        return bool(self.tokenizer.init_kwargs.get("trained_with_tools"))

    @property
    def adds_bos(self) -> bool:
        """Whether a server should start a prompt with the BOS: only if the trained conversations did."""
        is_added = self.tokenizer.bos_token_id in leading_ids(self.tokenizer)
        return is_added and self.try_text([USER]).startswith(self.tokenizer.bos_token)

    def adapted(self, messages: list[Message], tools: list[Any] | None = None) -> Chat:
        """Return the conversation as the template is given it, after rewriting."""
        return self._rewriter.adapt(Chat(messages, tools or [], {}))

    def text(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """Return the prompt for the next reply. Raise `BadRow` if the template refuses the conversation."""
        if self.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        chat = self.adapted(messages, tools)
        return self._template.render(chat.messages, chat, True)

    def try_text(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """Return the prompt, or nothing for a conversation that the template refuses and that was never trained."""
        try:
            return self.text(messages, tools)
        except BadRow:
            return ""
