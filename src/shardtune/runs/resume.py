"""Decide whether a command starts a run, continues one, replaces one, or has nothing left to do."""

import contextlib
import os
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from shardtune.adapters.peft_files import CONFIG_FILE
from shardtune.base.hub import read_json_object
from shardtune.checkpoints.manifest import DamagedCheckpoint, is_checkpoint, read_manifest
from shardtune.checkpoints.state import list_checkpoints, verify_checkpoint
from shardtune.config.adapter_folder import pinned
from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.errors import UserError
from shardtune.parallel.agree import on_first_rank
from shardtune.parallel.ranks import Ranks
from shardtune.runs.folder import RunFolder, read_ledger
from shardtune.runs.identity import Identity, differences, is_from_first_release


@dataclass
class Start:
    """Where a command's run starts: from nothing, from a checkpoint, or not at all."""

    is_finished: bool = False
    # Remove the run that is in the folder, once this one has shown that it can train.
    replace: bool = False
    # The checkpoint that `resume_from_checkpoint` named when this run began.
    resumed_from: str | None = None
    # The checkpoints to try, newest first, and the first of them that is whole.
    candidates: list[Path] = field(default_factory=list)
    checkpoint: Path | None = None
    manifest: dict[str, Any] = field(default_factory=dict)
    # The candidates before `checkpoint`, which are set aside and not removed.
    damaged: list[Path] = field(default_factory=list)

    def trained_token_rows(self) -> list[int] | None:
        """Return the tokens whose rows the checkpoint trains, if it can tell.

        Another release may have chosen others.
        """
        if not self.checkpoint or not (self.checkpoint / CONFIG_FILE).is_file():
            return None
        by_module = read_json_object(self.checkpoint / CONFIG_FILE).get("trainable_token_indices") or {}
        return sorted({token for tokens in by_module.values() for token in tokens})


def run_to_continue(options: Options) -> Identity | None:
    """Return the identity of the run that this command may continue."""
    ledger = read_ledger(Path(options.output_dir))
    saved = ledger.get("identity") or _identity_of(list(list_checkpoints(Path(options.output_dir)).values()))
    if ledger.get("result") and options.overwrite_output_dir:
        saved = None
    if options.resume_from_checkpoint:
        saved = _identity_of([Path(options.resume_from_checkpoint)]) or saved
    return saved


def pinned_inputs(options: Options, saved: Identity | None) -> tuple[dict[str, str | None], date]:
    """Return the commits and the day that the run began with.

    A branch may move, and some chat templates print the date.
    """
    before = saved["options"] if saved else {}
    revision = before.get("revision") if before.get("model") == options.model else None
    adapter = options.adapter
    if adapter:
        began_with = before.get("adapter") or ""
        adapter = began_with if adapter in (began_with, began_with.partition("@")[0]) else pinned(adapter)
    began = date.fromisoformat(saved["began"]) if saved else date.today()
    return {"revision": options.revision or revision, "adapter": adapter}, began


def choose_start(options: Options, identity: Identity, folder: RunFolder, ranks: Ranks) -> Start:
    """Decide where this command starts, and verify its checkpoint. Collective. Changes nothing on disk."""
    start = on_first_rank(ranks, lambda: _decide_start(options, identity, folder))
    for path in start.candidates:
        try:
            manifest = verify_checkpoint(path, ranks)
        except DamagedCheckpoint as damage:
            if str(path) == options.resume_from_checkpoint:
                raise UserError(f"{damage} Name another, or leave resume_from_checkpoint out.") from None
            notice(f"{damage} It is skipped.")
            start.damaged.append(path)
            continue
        if changes := differences(manifest["identity"], identity):
            raise UserError(
                f"{path} is from a different run: {'; '.join(changes)}. Use the options in its run.yaml to resume it, "
                "or pass it as --adapter to start a new run from its weights."
            )
        start.checkpoint, start.manifest = path, manifest
        return start
    if start.candidates:
        notice("No checkpoint is whole, so the run starts from its first step.")
    return start


def _decide_start(options: Options, identity: Identity, folder: RunFolder) -> Start:
    """Return the start that the folder's content calls for, with checkpoints still to verify, or refuse the command."""
    picked = options.resume_from_checkpoint and os.path.abspath(options.resume_from_checkpoint)  # noqa: PTH100
    own = list(list_checkpoints(folder.path).values())
    saved = folder.identity() or _identity_of(own)
    changes = differences(saved, identity) if saved else []
    # A requeued job names the same checkpoint again, and must not lose what it has done since.
    is_repeat = bool(saved) and not changes and picked in (None, folder.ledger.get("resumed_from"))
    if picked and not is_repeat and not is_checkpoint(picked):
        hint = f" The newest is {own[0]}." if own else ""
        raise UserError(
            f"resume_from_checkpoint {picked} is not a shardtune checkpoint. "
            f"Leave the option out to continue from any in output_dir.{hint}"
        )
    is_in_the_way = changes or (folder.is_finished and options.overwrite_output_dir)
    _refuse_to_replace_inputs(options, folder.path, folder.own_files() if is_in_the_way else [])
    if not options.overwrite_output_dir:
        if changes:
            raise UserError(
                f"output_dir {folder.path} holds a different run: {'; '.join(changes)}. {_hint_for(saved, changes)}"
                "Undo the change to continue it, choose another output_dir, or pass --overwrite_output_dir."
            )
        if foreign := folder.foreign_results():
            raise UserError(
                f"output_dir {folder.path} holds {foreign[0]}, which shardtune did not write. Choose another "
                "output_dir, or pass --overwrite_output_dir: what is in the way is then kept as NAME.bak."
            )
        if is_repeat and folder.is_finished:
            return Start(is_finished=True)
    if is_repeat and not folder.is_finished:
        fallback = [Path(picked)] if picked and Path(picked) not in own and is_checkpoint(picked) else []
        return Start(resumed_from=folder.ledger.get("resumed_from"), candidates=own + fallback)
    if picked:
        return Start(replace=bool(changes), resumed_from=picked, candidates=[Path(picked)])
    # Damaged checkpoints that cannot say whose they are get their notice, and are not removed unasked.
    return Start(replace=True) if saved or not own else Start(candidates=own)


def _hint_for(saved: Identity | None, changes: list[str]) -> str:
    """Return advice for a run of 0.1.0 whose rows are now read differently, and otherwise nothing."""
    if not saved or not is_from_first_release(saved) or not any("content of dataset" in change for change in changes):
        return ""
    return (
        "shardtune 0.1.0 began it, and read some rows in another way. If the file is the same, finish the run with "
        "that release, or bring its token cache here. "
    )


def _refuse_to_replace_inputs(options: Options, folder: Path, replaced: list[Path]) -> None:
    for name in ("model", "adapter", "chat_template", "dataset", "eval_dataset"):
        value = getattr(options, name) or []
        # Not pathlib's `exists`, which raises on a template's text.
        for location in filter(os.path.exists, [value] if isinstance(value, str) else value):
            path = Path(location).resolve()
            is_the_folder = name in ("model", "adapter") and path == folder.resolve()
            if is_the_folder or any(path.is_relative_to(own.resolve()) for own in replaced):
                raise UserError(
                    f"{name} {location} would be replaced by the run that reads it. Choose another output_dir."
                )


def _identity_of(checkpoints: list[Path]) -> Identity | None:
    """Return the identity in the first of the checkpoints whose manifest is undamaged."""
    for path in checkpoints:
        with contextlib.suppress(DamagedCheckpoint):
            return read_manifest(path)["identity"] if is_checkpoint(path) else None
    return None
