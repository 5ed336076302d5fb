"""One run's checkpoints: what goes into them, which are kept, and which is the best."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardtune.checkpoints.manifest import DamagedCheckpoint
from shardtune.checkpoints.state import (
    Describe,
    State,
    checkpoint_path,
    list_checkpoints,
    load_state,
    verify_checkpoint,
    write_checkpoint,
)
from shardtune.console import notice
from shardtune.files import SCRATCH, remove, writing
from shardtune.parallel.agree import on_first_rank
from shardtune.parallel.ranks import Ranks
from shardtune.runs.history import METRICS, History, as_lines


class CheckpointStore:
    """Writes one run's checkpoints, keeps the newest `limit` and the best, and loads the best again.

    `describe` and `copy` are as in `write_checkpoint`.
    """

    def __init__(
        self,
        folder: Path,
        state: State,
        history: History,
        ranks: Ranks,
        limit: int,
        describe: Describe,
        copy: bool,
    ) -> None:
        self._folder, self._state, self._history, self._ranks = folder, state, history, ranks
        self._limit, self._describe, self._copy = limit, describe, copy
        # A rank of a killed run may still be writing to its own draft.
        self._draft_prefix = SCRATCH + ranks.gather(secrets.token_hex(6))[0]
        # Checkpoints past the one resumed are damaged or were passed over, and do not count towards the limit.
        self._trusted = {step for step in list_checkpoints(folder) if step <= history.step}

    @property
    def is_whole_on_each_rank(self) -> bool:
        """Whether no trained tensor is sharded, as is usual for adapters."""
        return not any(isinstance(tensor, DTensor) for tensor in self._state["model"].values())

    def write(self, group: dist.ProcessGroup, staged: Callable[[], None]) -> None:
        """Save the last finished step, from the saver's thread."""
        step = self._write(self._draft_prefix, group, staged, self._copy)
        self._trusted.add(step)
        if self._ranks.is_first and self._limit:
            self._prune(step)

    def write_alone(self) -> None:
        """Save the last finished step without the other ranks. The state must be whole on this one."""
        self._write(f"{self._draft_prefix}-alone", None, lambda: None, copy=False)

    def _write(self, draft_prefix: str, group: dist.ProcessGroup | None, staged: Callable[[], None], copy: bool) -> int:
        records = list(self._history.records)
        step = len(records)

        def describe(draft: Path) -> dict[str, Any]:
            (draft / METRICS).write_text(as_lines(records))
            return {"step": step} | self._describe(draft)

        draft = self._folder / f"{draft_prefix}-{step}"
        write_checkpoint(self._state, draft, checkpoint_path(self._folder, step), group, staged, describe, copy)
        return step

    def load_best(self, run_id: str, resumed_from: str | None) -> int:
        """Load the weights with the lowest evaluation loss, and return their step. Collective."""
        folders = [self._folder, Path(resumed_from).parent] if resumed_from else [self._folder]
        available = on_first_rank(
            self._ranks, lambda: [found for folder in folders for found in list_checkpoints(folder).items()]
        )
        for step in self._history.ranked_steps():
            if step == self._history.step:
                break
            for path in [path for saved_step, path in available if saved_step == step]:
                try:
                    if verify_checkpoint(path, self._ranks)["run_id"] == run_id:
                        load_state({"model": self._state["model"]}, path)
                        return step
                except DamagedCheckpoint as damage:
                    notice(f"{damage} It is skipped.")
            notice(f"Step {step} has a lower eval_loss than the step saved, but no whole checkpoint.")
        return self._history.step

    def _prune(self, newest: int) -> None:
        """Remove the checkpoints before `newest` that are neither among the last `limit` nor the best."""
        present = list_checkpoints(self._folder)
        trusted = [step for step in present if step in self._trusted]
        best = [step for step in self._history.ranked_steps() if step in trusted][:1]
        with writing(self._folder):
            for step, path in present.items():
                if step < newest and step not in trusted[: self._limit] + best:
                    remove(path)
