"""One step of the trainer, without a run around it, and the same step in Transformers and PEFT."""

import zlib
from copy import deepcopy

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoTokenizer

from shardtune.base.skeleton import auto_class
from shardtune.base.source import ModelSource
from shardtune.config.options import Options
from shardtune.data.prepare import prepare_data
from shardtune.data.steps import Steps
from shardtune.parallel.mesh import local, local_rows
from shardtune.parallel.placement import Placement
from shardtune.parallel.ranks import join_ranks
from shardtune.training.planning import Setup
from shardtune.training.resolution import Run
from shardtune.training.result_files import ResultFiles
from shardtune.training.startup import load_trainer, score_reference
from tests.support.models import token_rows
from tests.support.reference import log_probability

# Longer than the tiny models' windows, with a shared prefix, and more than one to a pack on two ranks.
ROWS = token_rows(4, prefix=7, shortest=3, longest=16)


def run_with(options, placement, rows=None):
    """A run with this placement, which no plan has chosen."""
    ranks = join_ranks()
    source = ModelSource(options)
    data = prepare_data(options, source.context_length, rows=rows)
    setup = Setup({}, options.precision, placement, "")
    return Run(options.settled(max_length=data.max_length), source, data, Steps(data.train, options), setup, ranks)


def build_trainer(model, rows=ROWS, placement=None, **settings):
    defaults = {"precision": "fp32", "batch_size": len(rows), "shuffle": False}
    options = Options(model=str(model), **defaults | settings).resolved()
    run = run_with(options, Placement(**{"shard_ranks": join_ranks().world_size} | (placement or {})), rows)
    trainer = load_trainer(run)
    score_reference(trainer, run, None)
    return run, trainer


def move_adapters(trainer):
    """Move a fresh adapter from zero, so that all of it shows."""
    for name, tensor in trainer.trainable().items():
        noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        local(tensor).add_(noise[slice(*local_rows(tensor))].to(local(tensor).device), alpha=0.02)


def first_step(model, output=None, rows=ROWS, placement=None, **settings):
    """The metrics of a step on all rows."""
    run, trainer = build_trainer(model, rows, placement, **settings)
    if "adapter" not in settings and settings.get("tune") != "full":
        move_adapters(trainer)
    metrics = trainer.compute_gradients(0, [run.data.train[index] for index in range(len(rows))])
    if output:
        ResultFiles(trainer.prepared, run.data).save_model(output)
    return metrics | {"packed": trainer.model.packing.padding_free}


def first_steps(cases):
    """For `run_ranks`: each case holds the arguments of `first_step`. One that fails gives its error."""

    def attempt(case):
        try:
            return first_step(**case)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}

    return [attempt(case) for case in cases]


def load_reference(model, adapter=None, vocab_size=None):
    loaded = auto_class(AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if adapter and (adapter / "tokenizer.json").exists():
        vocab_size = vocab_size or max(
            len(AutoTokenizer.from_pretrained(adapter)), loaded.config.get_text_config().vocab_size
        )
    if vocab_size and vocab_size != loaded.config.get_text_config().vocab_size:
        loaded.resize_token_embeddings(vocab_size, mean_resizing=False)
    return (PeftModel.from_pretrained(loaded, adapter, is_trainable=True) if adapter else loaded).eval()


def reference_step(model, rows=ROWS):
    """One example at a time, each from the state in which the model was loaded."""
    trained_tokens = sum(label != -100 for row in rows for label in row["labels"][1:])
    rotaries = {module: deepcopy(vars(module)) for module in model.modules() if hasattr(module, "max_seq_len_cached")}
    loss = 0.0
    for row in rows:
        for module, state in rotaries.items():
            module.__dict__ = deepcopy(state)
        share = -log_probability(model, row) / trained_tokens
        share.backward()
        loss += share.item()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return {"loss": loss, "grad_norm": torch.nn.utils.get_total_norm(gradients).item()}


def assert_same_step(found, expected, tolerance=1e-4):
    assert "error" not in found, found["error"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=tolerance), (found, expected)
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=tolerance), (found, expected)
