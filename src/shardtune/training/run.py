"""A run, from options to saved model. Every rank calls these functions."""

import contextlib
import dataclasses
import secrets
from functools import partial
from pathlib import Path
from typing import Any

from shardtune.activity import set_stage, transferring
from shardtune.checkpoints.state import load_state
from shardtune.config.options import Options
from shardtune.config.run_file import RUN_FILE, write_run_file
from shardtune.console import notice
from shardtune.errors import is_out_of_device_memory
from shardtune.files import scratch_path, writing
from shardtune.launch.meeting import watched_ranks
from shardtune.launch.watch import Watch
from shardtune.model.build import count_parameters
from shardtune.parallel.agree import on_first_rank, require_same_options
from shardtune.parallel.ranks import Ranks
from shardtune.reporting.model_card import model_card
from shardtune.reporting.plot import plot_history
from shardtune.reporting.reporter import Callback, Reporter
from shardtune.reporting.trackers import check_trackers
from shardtune.runs.checkpoint_store import CheckpointStore
from shardtune.runs.folder import RunFolder, require_shared
from shardtune.runs.history import METRICS, History, Record, read_records
from shardtune.runs.identity import Identity, identify
from shardtune.runs.resume import Start, choose_start
from shardtune.runs.saver import Saver
from shardtune.training.evaluation import evaluate_all, in_batches
from shardtune.training.intervals import Intervals
from shardtune.training.loop import Loop
from shardtune.training.out_of_memory import explaining_memory, release_memory, with_leaner_plans
from shardtune.training.planning import Shortfall
from shardtune.training.resolution import RowsInMemory, Run, read_evaluation_inputs, read_training_inputs, resolve_run
from shardtune.training.result_files import ResultFiles
from shardtune.training.schedule import learning_rates
from shardtune.training.startup import load_evaluator, load_trainer, score_reference


def run_training(
    options: Options, callback: Callback = None, rows: RowsInMemory = None, eval_rows: RowsInMemory = None
) -> Record:
    """Train, or continue training, and return the last step's metrics."""
    with watched_ranks(options.stall_timeout) as (ranks, watch):
        require_same_options(options, ranks)
        return with_leaner_plans(partial(_train, options, callback, rows, eval_rows, ranks, watch), ranks, watch)


def run_evaluation(options: Options) -> Record:
    """Return the loss on `dataset`. Nothing is written."""
    with watched_ranks(options.stall_timeout) as (ranks, watch):
        require_same_options(options, ranks)
        result = with_leaner_plans(partial(_evaluate, options, ranks), ranks, watch)
        # `export --check` plans another model next.
        release_memory(ranks.device)
        return result


def _train(
    options: Options,
    callback: Callback,
    rows: RowsInMemory,
    eval_rows: RowsInMemory,
    ranks: Ranks,
    watch: Watch,
    shortfalls: list[Shortfall],
) -> Record:
    """Make one attempt at the run: read its inputs, find where it starts, plan it, load it and train."""
    check_trackers(options)
    if any(shortfall.had_begun for shortfall in shortfalls):
        # The folder now holds this very run.
        options = options.settled(overwrite_output_dir=False)
    inputs = read_training_inputs(options, ranks, rows, eval_rows)
    options = inputs.options
    assert inputs.steps is not None
    intervals = Intervals(options, inputs.steps, bool(inputs.data.evals))
    folder = RunFolder(Path(options.output_dir))
    try:
        set_stage("opening output_dir")
        on_first_rank(ranks, folder.lock)
        if options.save_strategy != "no":
            require_shared(folder.path, ranks)
        identity = on_first_rank(ranks, lambda: identify(options, inputs.data, inputs.began, inputs.from_first_release))
        start = choose_start(options, identity, folder, ranks)
        if start.is_finished:
            notice(f"The run in {folder.path} is already finished. --overwrite_output_dir trains it again.")
            return on_first_rank(ranks, lambda: folder.ledger["result"])
        run = resolve_run(inputs, ranks, shortfalls, start.manifest.get("setup"))
        identity["options"]["precision"] = run.options.precision
        notice(run.setup.plan)
        training: _Training | None = None
        with explaining_memory(run.setup, run.options, ranks, lambda: bool(training and training.has_begun)):
            training = _Training(run, intervals, folder, identity, start)
            return training.train(callback, watch)
    finally:
        folder.unlock()


def _evaluate(options: Options, ranks: Ranks, shortfalls: list[Shortfall]) -> Record:
    run = resolve_run(read_evaluation_inputs(options, ranks), ranks, shortfalls)
    notice(_what_is_scored(run))
    with explaining_memory(run.setup, run.options, ranks):
        evaluator = load_evaluator(run)
        return evaluator.evaluate(in_batches(run.data.train)) | evaluate_all(evaluator, run.data.evals)


def _what_is_scored(run: Run) -> str:
    options, data = run.options, run.data
    quantized = "" if options.quantization == "none" else f" in {options.quantization}"
    adapter = f"with the adapter {options.adapter}" if options.adapter else "without an adapter"
    held_out = " `eval_loss` is on the evaluation data." if data.evals else ""
    rows = f"{len(data.train):,} examples of {', '.join(options.dataset)}"
    if options.objective_traits.needs_reference:
        adapter += f", against {'its base' if options.reference in ('start', 'base') else options.reference}"
    return f"Scoring {options.model}{quantized} {adapter}. `loss` is on {rows}.{held_out}"


class _Training:
    """A loaded run in its locked folder."""

    def __init__(self, run: Run, intervals: Intervals, folder: RunFolder, identity: Identity, start: Start) -> None:
        assert run.steps is not None
        self.run, self.steps, self.intervals = run, run.steps, intervals
        self.folder, self.identity, self.start = folder, identity, start
        # Whether the folder has been taken over, after which an attempt with a leaner plan must not replace it.
        self.has_begun = False
        self.learning_rate = learning_rates(run.options, run.steps)
        self.run_id = on_first_rank(run.ranks, lambda: start.manifest.get("run_id", secrets.token_hex(8)))
        self.trainer = load_trainer(run, on_first_rank(run.ranks, start.trained_token_rows))
        self.files = ResultFiles(self.trainer.prepared, run.data)
        self.parameters, self.trained_parameters = count_parameters(self.trainer.model)

    def train(self, callback: Callback, watch: Watch) -> Record:
        """Train from the start or the checkpoint to the end, save the result, and return the last step's metrics."""
        options, ranks, trainer = self.run.options, self.run.ranks, self.trainer
        score_reference(trainer, self.run, self.folder.reference_cache(self.identity))
        history = self._resume()
        on_first_rank(ranks, lambda: self._open_folder(history))
        self.has_begun = True

        keep, copies = options.save_total_limit, self.run.placement.stage_checkpoints
        store = CheckpointStore(self.folder.path, trainer.state(), history, ranks, keep, self._describe, copies)
        reporter = Reporter(options, history, len(self.steps), self.run_id, callback, ranks.is_first)
        watch.before_exit = reporter.interrupt
        with contextlib.closing(reporter), Saver(store, history, ranks, self.intervals.save_seconds, watch) as saver:
            loop = Loop(
                trainer, self.run.data, self.steps, self.learning_rate, self.intervals, history, saver, reporter.report
            )
            try:
                loop.run()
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

    def _resume(self) -> History:
        """Load the checkpoint, if there is one, and return the metrics so far."""
        ranks, checkpoint, manifest = self.run.ranks, self.start.checkpoint, self.start.manifest
        if checkpoint:
            with transferring(f"loading {checkpoint.name}"):
                load_state(self.trainer.state(), checkpoint)
            notice(f"Resuming from {checkpoint}, after step {manifest['step']} of {len(self.steps)}.")
        records = on_first_rank(ranks, lambda: read_records(checkpoint, manifest) if checkpoint else [])
        return History(records, self.folder.path if ranks.is_first else None)

    def _open_folder(self, history: History) -> None:
        self.folder.begin(self.identity, self.start.resumed_from, self.start.replace, self.start.damaged)
        self.folder.claim(METRICS)
        self.folder.write(RUN_FILE, lambda draft: write_run_file(self.run.options, draft))
        history.rewrite()
        notice(
            f"Training {self.trained_parameters:,} of {self.parameters:,} parameters on "
            f"{len(self.run.data.train):,} examples, for {len(self.steps):,} steps in {self.run.options.precision}."
        )

    def _describe(self, checkpoint: Path) -> dict[str, Any]:
        """Add what makes a checkpoint usable by itself, and return its manifest's fields."""
        write_run_file(self.run.options, checkpoint / RUN_FILE)
        self.files.save_description(checkpoint)
        return {"run_id": self.run_id, "identity": self.identity, "setup": dataclasses.asdict(self.run.setup)}

    def _save_model(self, history: History, step: int) -> None:
        options, ranks, folder = self.run.options, self.run.ranks, self.folder
        draft = on_first_rank(ranks, lambda: scratch_path(folder.path))
        with writing(folder.path):
            draft.mkdir(parents=True, exist_ok=True)
            self.files.save_model(draft)
        ranks.gather(None)

        def publish() -> None:
            folder.move_in(draft)
            folder.write("training_loss.png", lambda path: plot_history(history.records, path))
            card = model_card(options, history.records, step, self.trained_parameters)
            name = "README.md" if folder.is_free("README.md") else "model_card.md"
            folder.write(name, lambda path: path.write_text(card, encoding="utf-8"))
            folder.finish(history.records[-1])

        on_first_rank(ranks, publish)
        best = ", the best by eval_loss," if options.load_best_model_at_end else ""
        notice(f"Saved the {'adapter' if options.tune == 'lora' else 'model'} of step {step}{best} to {folder.path}.")
