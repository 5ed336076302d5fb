"""Conversations written as one text, as in Anthropic's HH pairs: "Human: ...", a blank line, "Assistant: ..."."""

import re

from shardtune.data.rows.messages import Message

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def read_transcript(prompt: str, reply: str) -> list[Message] | None:
    """Return the turns of a prompt and its reply, or None if they are no transcript. The prompt may be empty."""
    if prompt and not prompt.rstrip(" ").endswith("\n\nAssistant:"):
        return None
    before, *pieces = _SPEAKER.split(prompt + reply)
    speakers = pieces[::2]
    # Only a prompt can be told from ordinary text if a system prompt comes first.
    if speakers[:1] != ["Human"] or "Assistant" not in speakers or (before and not prompt):
        return None
    turns: list[Message] = [{"role": "system", "content": before}] if before else []
    for speaker, text in zip(speakers, pieces[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if turns and turns[-1]["role"] == role:
            # Many templates insist that turns alternate.
            turns[-1]["content"] += f"\n\n{text}"
        else:
            turns.append({"role": role, "content": text})
    return turns
