"""Bring sequences of signed tokens (see encode.py) within `max_length`."""

import numpy as np


def has_trained_token(tokens: np.ndarray) -> bool:
    """Return whether any of these signed tokens is in the loss."""
    # Nothing predicts the first token.
    return len(tokens) > 1 and bool(tokens[-1] >= 0 or tokens[1:].max() >= 0)


def split_document(tokens: np.ndarray, limit: int, leading_ids: list[int]) -> list[np.ndarray]:
    """Cut a document into pieces of at most `limit` tokens, each starting with the model's BOS if it uses one."""
    if len(tokens) <= limit:
        return [tokens]
    leading = ~np.array(leading_ids[: limit - 1], np.int32)
    starts = list(range(limit, len(tokens), limit - len(leading)))
    # A last piece of one token would have nothing to predict it from.
    if starts and starts[-1] == len(tokens) - 1 and not len(leading):
        starts[-1] -= 1
    first, *rest = np.split(tokens, starts)
    return [first, *(np.concatenate([leading, piece]) for piece in rest)]


def _share(prompt: int, reply: int, room: int) -> tuple[int, int]:
    """Return how many tokens of a prompt and of its reply fit into `room`.

    A side that needs less than half of the room is kept whole. Otherwise both shrink in proportion.
    """
    if 2 * reply >= room:
        reply = min(reply, room - prompt if 2 * prompt < room else int(room * (reply / (prompt + reply))))
    return min(prompt, room - reply), reply


def _turns(tokens: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each exchange's prompt and reply: a run of untrained tokens, and the trained run after it."""
    trained = tokens >= 0
    turns = np.split(tokens, np.flatnonzero(trained[:-1] & ~trained[1:]) + 1)
    return [(turn[turn < 0], turn[turn >= 0]) for turn in turns]


def cut_turns(sequences: list[np.ndarray], limit: int) -> list[np.ndarray]:
    """Cut sequences to `limit` as LLaMA-Factory does: turn by turn, prompt and reply share the room that is left.

    The two sequences of a pair are cut alike, so that their prompts stay the same.
    """
    kept: list[list[np.ndarray]] = [[] for _ in sequences]
    for turn in zip(*map(_turns, sequences), strict=False):
        prompt, reply = _share(max(len(side[0]) for side in turn), max(len(side[1]) for side in turn), limit)
        for pieces, side in zip(kept, turn, strict=True):
            pieces += [side[0][:prompt], side[1][:reply]]
        limit -= prompt + reply
        if not limit:
            break
    return [np.concatenate(pieces) for pieces in kept]
