"""A run, from options to saved model. Every rank calls these functions."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterable
from datetime import date, datetime, time
from functools import cache, partial
from pathlib import Path
from typing import Any

from shardtune.activity import set_stage, transferring
from shardtune.base.source import ModelSource
from shardtune.checkpoints.state import load_state
from shardtune.config.options import Options
from shardtune.config.run_file import RUN_FILE, write_run_file
from shardtune.console import notice
from shardtune.data.prepare import Data, prepare_data
from shardtune.data.sources import with_absolute_data
from shardtune.data.steps import Steps
from shardtune.errors import UserError, is_out_of_device_memory
from shardtune.files import scratch_path, writing
from shardtune.launch.meeting import watched_ranks
from shardtune.launch.watch import Watch
from shardtune.parallel.agree import on_first_rank, require_same_options
from shardtune.parallel.ranks import Ranks
from shardtune.reporting.model_card import model_card
from shardtune.reporting.plot import plot_history
from shardtune.reporting.reporter import Callback, Reporter
from shardtune.reporting.trackers import check_trackers
from shardtune.runs.checkpoint_store import CheckpointStore
from shardtune.runs.first_release import has_tokens_of, with_first_defaults, with_first_tokens
from shardtune.runs.folder import RunFolder, require_shared
from shardtune.runs.history import METRICS, History, Record, read_records
from shardtune.runs.identity import Identity, identify
from shardtune.runs.resume import Start, choose_start, pinned_inputs, run_to_continue
from shardtune.runs.saver import Saver
from shardtune.training.intervals import Intervals
from shardtune.training.loop import Loop, evaluate_all
from shardtune.training.out_of_memory import explaining_memory, release_memory, with_leaner_plans
from shardtune.training.planning import Setup, Shortfall, choose_setup
from shardtune.training.schedule import warmup_steps
from shardtune.training.step import Engine

Rows = Iterable[dict[str, Any]] | None


def run_training(options: Options, callback: Callback = None, rows: Rows = None, eval_rows: Rows = None) -> Record:
    """Train, or continue training, and return the last step's metrics."""
    with watched_ranks(options.stall_timeout) as (ranks, watch):
        require_same_options(options, ranks)
        return with_leaner_plans(partial(_train, options, callback, rows, eval_rows, ranks, watch), ranks, watch)


def run_evaluation(options: Options) -> Record:
    """The loss on `dataset`. Nothing is written."""
    with watched_ranks(options.stall_timeout) as (ranks, watch):
        require_same_options(options, ranks)
        result = with_leaner_plans(partial(_evaluate, options, ranks), ranks, watch)
        # `export --check` plans another model next.
        release_memory(ranks.device)
        return result


def _train(
    options: Options,
    callback: Callback,
    rows: Rows,
    eval_rows: Rows,
    ranks: Ranks,
    watch: Watch,
    shortfalls: list[Shortfall],
) -> Record:
    check_trackers(options)
    if any(shortfall.had_begun for shortfall in shortfalls):
        options = options.model_copy(update={"overwrite_output_dir": False})
    saved = on_first_rank(ranks, lambda: run_to_continue(options))
    with transferring("finding the adapter"):
        pins, began = on_first_rank(ranks, lambda: pinned_inputs(options, saved))
    options = with_absolute_data(options).model_copy(update=pins)
    earlier = with_first_defaults(options, saved)
    read = partial(_read_inputs, ranks=ranks, today=began, rows=rows, eval_rows=eval_rows)
    inputs = read(earlier, first_release=saved) if earlier else read(options)
    if earlier and saved and options.overwrite_output_dir and not has_tokens_of(saved, inputs[2]):
        # This run replaces that one, and gets today's defaults.
        earlier, inputs = None, read(options)
    options, source, data = inputs
    steps = Steps(data.train, options)
    options = options.model_copy(update={"warmup_steps": float(warmup_steps(options, len(steps)))})
    intervals = Intervals(options, steps, bool(data.evals))
    folder = RunFolder(Path(options.output_dir))
    try:
        set_stage("opening output_dir")
        on_first_rank(ranks, folder.lock)
        if options.save_strategy != "no":
            require_shared(folder.path, ranks)
        identity = on_first_rank(ranks, lambda: identify(options, data, began, bool(earlier)))
        start = choose_start(options, identity, folder, ranks)
        if start.is_finished:
            notice(f"The run in {folder.path} is already finished. --overwrite_output_dir trains it again.")
            return on_first_rank(ranks, lambda: folder.ledger["result"])
        setup = choose_setup(options, source, data, ranks, shortfalls, start.manifest.get("setup"))
        # The last two are for this command only. In run.yaml, they would let an edited copy replace the run unasked.
        settled = {"precision": setup.precision, "resume_from_checkpoint": None, "overwrite_output_dir": False}
        options = options.model_copy(update=settled)
        identity["options"]["precision"] = setup.precision
        token_rows = on_first_rank(ranks, start.trained_token_rows)
        notice(setup.plan)
        run: _Run | None = None
        with explaining_memory(setup, options, ranks, lambda: bool(run and run.has_begun)):
            engine = Engine(options, source, data, steps, setup.placement, ranks, token_rows)
            run = _Run(options, ranks, data, steps, intervals, folder, identity, start, setup, engine)
            return run.train(callback, watch)
    finally:
        folder.unlock()


def _evaluate(options: Options, ranks: Ranks, shortfalls: list[Shortfall]) -> Record:
    options, source, data = _read_inputs(options, ranks, on_first_rank(ranks, date.today))
    setup = choose_setup(options, source, data, ranks, shortfalls, training=False)
    options = options.model_copy(update={"precision": setup.precision})
    notice(_what_is_scored(options, data))
    with explaining_memory(setup, options, ranks):
        engine = Engine(options, source, data, None, setup.placement, ranks)
        engine.begin(None)
        return engine.evaluate(data.train) | evaluate_all(engine, data, options)


def _what_is_scored(options: Options, data: Data) -> str:
    quantized = "" if options.quantization == "none" else f" in {options.quantization}"
    adapter = f"with the adapter {options.adapter}" if options.adapter else "without an adapter"
    held_out = " `eval_loss` is on the evaluation data." if data.evals else ""
    rows = f"{len(data.train):,} examples of {', '.join(options.dataset)}"
    if options.objective in ("dpo", "kto"):
        adapter += f", against {'its base' if options.reference in ('start', 'base') else options.reference}"
    return f"Scoring {options.model}{quantized} {adapter}. `loss` is on {rows}.{held_out}"


def _read_inputs(
    options: Options,
    ranks: Ranks,
    today: date,
    rows: Rows = None,
    eval_rows: Rows = None,
    first_release: Identity | None = None,
) -> tuple[Options, ModelSource, Data]:
    """The model's config and the data, the same on every rank. `first_release` is a run of 0.1.0 to be continued."""

    @cache
    def read() -> tuple[ModelSource, Data]:
        with transferring("reading the model's config and the data"):
            source, now = ModelSource(options), datetime.combine(today, time())
            prepare = partial(prepare_data, options, source.context_length, source.revision, rows, eval_rows, now)
            return source, with_first_tokens(prepare, first_release, options) if first_release else prepare()

    # One rank of each node fills the caches, so a rank that waits for a cache's lock waits for another node or run.
    set_stage("reading the data")
    if ranks.local_rank == 0:
        read()
    ranks.gather(None)
    source, data = read()
    seen = ranks.gather([source.revision, *(examples.fingerprint for examples in (data.train, *data.evals.values()))])
    if odd := [rank for rank, fingerprints in enumerate(seen) if fingerprints != seen[0]]:
        raise UserError(
            f"rank {odd[0]} reads other data, or another revision of the model, than rank 0. "
            "Give every node the same files, and every rank the same rows."
        )
    return options.model_copy(update={"revision": source.revision, "max_length": data.max_length}), source, data


@dataclasses.dataclass
class _Run:
    options: Options
    ranks: Ranks
    data: Data
    steps: Steps
    intervals: Intervals
    folder: RunFolder
    identity: Identity
    start: Start
    setup: Setup
    engine: Engine
    has_begun: bool = False

    def train(self, callback: Callback, watch: Watch) -> Record:
        options, ranks, engine, checkpoint = self.options, self.ranks, self.engine, self.start.checkpoint
        self.run_id = on_first_rank(ranks, lambda: self.start.manifest.get("run_id", secrets.token_hex(8)))
        engine.begin(self.folder.reference_cache(self.identity))
        state = engine.state()
        if checkpoint:
            with transferring(f"loading {checkpoint.name}"):
                load_state(state, checkpoint)
            notice(f"Resuming from {checkpoint}, after step {self.start.manifest['step']} of {len(self.steps)}.")
        records = on_first_rank(ranks, lambda: read_records(checkpoint, self.start.manifest) if checkpoint else [])
        history = History(records, self.folder.path if ranks.is_first else None)
        on_first_rank(ranks, lambda: self._open_folder(history))
        self.has_begun = True
        copy = self.setup.placement.stage_checkpoints
        store = CheckpointStore(self.folder.path, state, history, ranks, options.save_total_limit, self._describe, copy)
        reporter = Reporter(options, history, len(self.steps), self.run_id, callback, ranks.is_first)
        watch.before_exit = reporter.interrupt
        with contextlib.closing(reporter), Saver(store, history, ranks, self.intervals.save_seconds, watch) as saver:
            try:
                Loop(
                    options, engine, self.data, self.steps, self.intervals, history, saver, ranks, reporter.report
                ).run()
            except RuntimeError as error:
                if is_out_of_device_memory(error):
                    saver.save_now()
                raise
            set_stage("saving the result")
            saved_step = history.step
            if options.load_best_model_at_end and history.evaluations_since_best():
                # After this, a signal finds nothing left to save, and so cannot save the wrong weights.
                saver.request()
                saver.wait()
                saved_step = store.load_best(self.run_id, self.start.resumed_from)
            self._save_model(history, saved_step)
        return history.records[-1]

    def _open_folder(self, history: History) -> None:
        self.folder.begin(self.identity, self.start.resumed_from, self.start.replace, self.start.damaged)
        self.folder.claim(METRICS)
        self.folder.write(RUN_FILE, lambda draft: write_run_file(self.options, draft))
        history.rewrite()
        total, trainable = self.engine.parameter_counts
        notice(
            f"Training {trainable:,} of {total:,} parameters on {len(self.data.train):,} examples, "
            f"for {len(self.steps):,} steps in {self.setup.precision}."
        )

    def _describe(self, checkpoint: Path) -> dict[str, Any]:
        """Add what makes a checkpoint usable by itself, and return its manifest's fields."""
        write_run_file(self.options, checkpoint / RUN_FILE)
        self.engine.save_description(checkpoint)
        return {"run_id": self.run_id, "identity": self.identity, "setup": dataclasses.asdict(self.setup)}

    def _save_model(self, history: History, step: int) -> None:
        folder = self.folder
        draft = on_first_rank(self.ranks, lambda: scratch_path(folder.path))
        with writing(folder.path):
            draft.mkdir(parents=True, exist_ok=True)
            self.engine.save_model(draft)
        self.ranks.gather(None)

        def publish() -> None:
            folder.move_in(draft)
            folder.write("training_loss.png", lambda path: plot_history(history.records, path))
            card = model_card(self.options, history.records, step, self.engine.parameter_counts[1])
            name = "README.md" if folder.is_free("README.md") else "model_card.md"
            folder.write(name, lambda path: path.write_text(card, encoding="utf-8"))
            folder.finish(history.records[-1])

        on_first_rank(self.ranks, publish)
        best = ", the best by eval_loss," if self.options.load_best_model_at_end else ""
        notice(
            f"Saved the {'adapter' if self.options.tune == 'lora' else 'model'} of step {step}{best} to {folder.path}."
        )
