"""`shardtune data`."""

import sys
from typing import Any

import numpy as np
import orjson
from rich.console import Console
from rich.text import Text

from shardtune.config.options import Options
from shardtune.console import printable
from shardtune.data.chat.tokenizer import read_context_length
from shardtune.data.example import Example
from shardtune.data.prepare import Data, prepare_data

_LONGEST_RUN = 1200
_BARS, _BAR_WIDTH = 10, 40


def show_examples(options: Options, as_json: bool) -> None:
    """Tokenize the data as a run would, and print it."""
    context_length = read_context_length(options)
    if context_length is None:
        # Imported late, since it takes seconds and few models need it here.
        from shardtune.base.source import ModelSource

        context_length = ModelSource(options).context_length
    show_data(prepare_data(options, context_length), as_json)


def show_data(data: Data, as_json: bool) -> None:
    """Print the first examples, a histogram of lengths and the counts, or with `as_json` every example's tokens."""
    if as_json:
        style = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        sys.stdout.writelines(orjson.dumps(_as_object(example), option=style).decode() for example in data.train)
        return
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color
    console.print(f"Trained tokens are {'green' if coloured else 'between [[ and ]]'}.")
    for number, sequences in enumerate(data.preview, 1):
        for side, runs in zip([", chosen", ", rejected"] if len(sequences) == 2 else [""], sequences, strict=True):
            console.print(f"\nExample {number}{side}", style="bold")
            console.print(Text.assemble(*(_run(text, trained, coloured) for text, trained in runs)))
    console.print("\nLength in tokens", style="bold")
    console.print("\n".join(_histogram(data.train.sequence_lengths)))
    console.print()
    for name, count in _totals(data).items():
        console.print(f"{count:>14,}  {printable(name)}")


def _as_object(example: Example) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    sides = ["chosen_", "rejected_"] if len(example.sequences) == 2 else [""]
    for side, sequence in zip(sides, example.sequences, strict=True):
        fields |= {f"{side}input_ids": sequence.input_ids, f"{side}labels": sequence.labels}
    return fields if example.desirable is None else fields | {"label": example.desirable}


def _run(text: str, trained: bool, coloured: bool) -> tuple[str, str]:
    """Return a stretch of trained or untrained text, shortened if it is long, and its style."""
    if len(text) > _LONGEST_RUN:
        half = _LONGEST_RUN // 2
        text = f"{text[:half]} ... ({len(text) - 2 * half:,} characters not shown) ... {text[-half:]}"
    text = printable(text)
    return (text if coloured else f"[[{text}]]", "green") if trained else (text, "dim")


def _histogram(lengths: np.ndarray) -> list[str]:
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // _BARS + 1
    counts = np.bincount((lengths - shortest) // width)
    bars = np.ceil(counts / counts.max() * _BAR_WIDTH).astype(int)
    return [
        f"{low:>7,} to {min(low + width - 1, longest):>7,}  {'#' * bar:<{_BAR_WIDTH}} {count:,}"
        for low, bar, count in zip(range(shortest, longest + 1, width), bars, counts, strict=True)
    ]


def _totals(data: Data) -> dict[str, int]:
    counts = data.counts
    return {
        "rows read": counts["rows"],
        "examples to train on": len(data.train),
        **{f"examples to evaluate on ({name})": len(examples) for name, examples in data.evals.items()},
        "tokens": int(data.train.lengths.sum()),
        "trained tokens": data.train.count_trained_tokens(),
        "max_length": data.max_length,
        "cut": counts.get("cut", 0),
        "dropped": counts.get("dropped", 0) + counts.get("untrained", 0),
        "split": counts.get("split", 0),
    }
