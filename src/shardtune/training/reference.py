"""Log-probabilities under the model as the run starts, computed once so that no second model is needed."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash
from torch import Tensor

from shardtune.adapters.choice import choose_tuning
from shardtune.adapters.peft_files import CONFIG_FILE
from shardtune.base.source import ModelSource
from shardtune.checkpoints.manifest import is_checkpoint
from shardtune.config.options import Options
from shardtune.config.resolve import LORA_OPTIONS
from shardtune.console import notice
from shardtune.data.example import Example, TokenSequence
from shardtune.files import replacing, writing
from shardtune.parallel.ranks import Ranks

_EXAMPLES_A_RANK = 128
# Every rank holds all of a batch, and the cache is saved only between batches.
_MOST_EXAMPLES = 2048
# A large model's pass takes hours, and may be pre-empted like any other part of the run.
_SAVE_SECONDS = 60
_CHECKSUM_BYTES = 16
_RECORD = np.dtype([("key", np.uint64), ("value", np.float64)])


def _key(sequence: TokenSequence) -> int:
    return xxhash.xxh3_64_intdigest(np.stack([sequence.input_ids, sequence.labels]).astype(np.int32).tobytes())


def is_base_the_reference(options: Options, is_training: bool) -> bool:
    # Evaluating an adapter against itself would say nothing, so there `start` is the base.
    return options.reference == "base" or (options.reference == "start" and not is_training)


def reference_options(options: Options, is_training: bool, source: ModelSource) -> Options | None:
    """Return options that load the reference, or None if the run's own model, with or without its adapter, is it."""
    reference = options.reference
    if is_base_the_reference(options, is_training):
        if not options.adapter or choose_tuning(options, source)[0].is_only_lora:
            return None
        return options.model_copy(update={"adapter": None})
    if reference == "start":
        return None
    folder = Path(reference)
    # A hub name without a revision is a model's.
    is_adapter = (folder / CONFIG_FILE).is_file() or is_checkpoint(folder) if folder.is_dir() else "@" in reference
    if not is_adapter:
        return options.model_copy(update={"model": reference, "revision": None, "adapter": None})
    # The adapter has the last word on its own shape.
    kept = {name: getattr(options, name) for name in options.model_fields_set.difference(LORA_OPTIONS)}
    return Options.model_validate(kept | {"adapter": reference})


class Reference:
    """Each sequence's log-probability, keyed by its tokens and labels so that it serves every epoch and order."""

    def __init__(self) -> None:
        self._values: dict[int, float] = {}

    def __getitem__(self, sequence: TokenSequence) -> float:
        return self._values[_key(sequence)]

    def fill(
        self,
        examples: Iterable[Example],
        score: Callable[[Sequence[Example]], Tensor],
        folder: Path | None,
        ranks: Ranks,
    ) -> None:
        """Score the examples that the cache in `folder` lacks. All ranks call this, and the first keeps the cache."""
        path = folder / "reference.bin" if folder and ranks.is_first else None
        cached = ranks.gather(_read(path))[0]
        self._values.update(zip(cached["key"].tolist(), cached["value"].tolist(), strict=True))
        known, saved_at = len(self._values), time.monotonic()
        missing = (example for example in examples if any(_key(part) not in self._values for part in example.sequences))
        while batch := list(islice(missing, min(_EXAMPLES_A_RANK * ranks.world_size, _MOST_EXAMPLES))):
            keys = [_key(sequence) for example in batch for sequence in example.sequences]
            self._values.update(zip(keys, score(batch).tolist(), strict=True))
            notice(f"Reference log-probabilities: {len(self._values):,} sequences")
            if path and time.monotonic() - saved_at >= _SAVE_SECONDS:
                self._write(path)
                saved_at = time.monotonic()
        if path and len(self._values) > known:
            self._write(path)

    def _write(self, path: Path) -> None:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        records = np.array(list(self._values.items()), _RECORD).tobytes()
        with replacing(path) as draft:
            draft.write_bytes(xxhash.xxh3_128_digest(records) + records)


def _read(path: Path | None) -> np.ndarray:
    """Return the cached records, or none if the file is missing or damaged. It holds a checksum and then them."""
    if path:
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            checksum, records = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == xxhash.xxh3_128_digest(records):
                return np.frombuffer(records, _RECORD)
            notice(f"The reference log-probabilities in {path} are damaged, and are computed again.")
    return np.empty(0, _RECORD)
