"""Hybrids, packed with shared prefixes on two sharded ranks, against Transformers and PEFT on one example at a time."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardtune.adapters.names import logical_name, peft_key
from shardtune.data.packs import build_pack
from shardtune.model.fusion import fuse_modules, is_fused
from shardtune.model.token_mixers import mixes_tokens
from shardtune.training.result_files import ResultFiles
from tests.support.commands import run_ranks
from tests.support.families import tiny_family
from tests.support.first_step import assert_same_step, build_trainer, load_reference, move_adapters, reference_step
from tests.support.models import token_rows

# Two families of prefixes, with a branch off a branch.
ROWS = token_rows(3, prefix=9, shortest=3, longest=40) + token_rows(2, seed=1, prefix=2, shortest=3, longest=9)
ROWS += [{name: [*values[:11], 5, 6, 7] for name, values in ROWS[0].items()}]
GROUPED = {"linear_num_key_heads": 2}
DENSE = {"indexer_budget": 64}
N_GRAMS = {"ple_layer_ids": [1], "eos_token_id": 2, "ngram_vocab_size_base": 50}
RECOMPUTED = {"placement": {"recompute_layers": 2}}
FULL = {"tune": "full"}
# By name: the family, changes to its config, and options.
CASES = {
    "qwen3_5": ("qwen3_5", GROUPED, RECOMPUTED),
    "qwen3_5, full": ("qwen3_5_text", GROUPED, FULL),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, {}),
    "qwen3_next": ("qwen3_next", GROUPED, {}),
    "qwen4": ("qwen4_text", DENSE | {"output_gate_type": "sigmoid"}, {}),
    "qwen4, with rows beyond its budget": ("qwen4_text", {"indexer_budget": 16}, RECOMPUTED),
    "qwen4_moe": ("qwen4_moe_text", DENSE | N_GRAMS, RECOMPUTED),
    "nemotron_h": ("nemotron_h", {"n_groups": 2}, RECOMPUTED),
    "nemotron_h, full": ("nemotron_h", {"n_groups": 2, "time_step_limit": (0.1, 0.9)}, FULL),
    "granitemoehybrid": ("granitemoehybrid", {"mamba_n_groups": 2}, {}),
    "bamba": ("bamba", {}, {}),
    "falcon_h1": ("falcon_h1", {"ssm_in_multiplier": 0.7, "ssm_multipliers": [0.5, 1.5, 0.8, 1.2, 0.9]}, {}),
    "falcon_h1 with a norm": ("falcon_h1", {"mamba_rms_norm": True, "mamba_n_groups": 2}, {}),
    "lfm2": ("lfm2", {"conv_bias": True}, FULL | RECOMPUTED),
    "lfm2_moe": ("lfm2_moe", {}, {}),
}


def long_memory_model(folder, family, **changes):
    """A tiny model whose states decay slowly and whose convolutions are strong, so that a leak would show."""
    path = tiny_family(folder, family, **changes) / "model.safetensors"
    weights = load_file(path)
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-4, 0, len(weight)))
        elif name.endswith("dt_bias"):
            weight.zero_()
        elif name.endswith(("conv1d.weight", "conv.weight")):
            weight.mul_(4)
    save_file(weights, path, {"format": "pt"})
    return folder


@torch.no_grad()
def change_of_others(trainer, examples):
    """Return how far other tokens in the first example of a pack move the log-probabilities of the rest."""
    packing = trainer.model.packing
    chosen = [
        place for place, example in enumerate(examples) if packing.for_length(len(example.sequences[0])).padding_free
    ]
    pack = build_pack(examples, chosen, packing)
    before = trainer.model(pack)
    own_rows = pack.paths[0][~torch.isin(torch.tensor(pack.paths[0]), torch.tensor(pack.paths[1])).numpy()]
    pack.input_ids[0, own_rows] += 1
    change = (trainer.model(pack) - before).abs()
    is_own = torch.isin(torch.tensor(pack.prediction_rows[pack.token_predictions]), torch.tensor(own_rows))
    assert change[is_own].max() > 0.01
    return change[~is_own].max().item()


def step_of(model, output, **settings):
    run, trainer = build_trainer(model, ROWS, **settings)
    if "tune" not in settings:
        move_adapters(trainer)
    examples = [run.data.train[index] for index in range(len(ROWS))]
    metrics = trainer.compute_gradients(0, examples)
    gradients = {}
    for name, parameter in trainer.optimizer.parameters.items():
        key = logical_name(name) if "tune" in settings else peft_key(name, trainer.prepared.tuning.target_parameters)
        if (grad := parameter.grad) is not None:
            gradients[key] = (grad.full_tensor() if hasattr(grad, "full_tensor") else grad).numpy().copy()
    ResultFiles(trainer.prepared, run.data).save_model(output)
    return metrics | {
        "gradients": gradients,
        "shares_prefixes": trainer.model.packing.shares_prefixes,
        "leak": change_of_others(trainer, examples),
    }


def steps_of(cases):
    return [step_of(**case) for case in cases]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = {}
    for name, (family, changes, settings) in CASES.items():
        folder = tmp_path_factory.mktemp(family)
        cases[name] = {"model": long_memory_model(folder / "model", family, **changes), "output": folder / "out"}
        cases[name] |= settings
    steps = run_ranks(2, steps_of, list(cases.values()))[0]
    return {name: (case, step) for (name, case), step in zip(cases.items(), steps, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_loss_and_every_gradient_match(results, name):
    case, step = results[name]
    assert step["shares_prefixes"]
    reference = load_reference(*[case["output"]] if "tune" in case else [case["model"], case["output"]])
    assert_same_step(step, reference_step(reference, ROWS))
    expected = {key.replace(".default", ""): value.grad for key, value in reference.named_parameters()}
    expected = {key: grad for key, grad in expected.items() if grad is not None}
    # Choosing keys has no gradient.
    assert expected.keys() == {key for key in step["gradients"] if ".indexer." not in key}
    errors = {
        key: ((torch.tensor(step["gradients"][key]) - grad).norm() / grad.norm()).item()
        for key, grad in expected.items()
    }
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize("name", CASES)
def test_one_example_does_not_change_another(results, name):
    # Experts take their tokens in batches, whose size changes the last bits.
    assert results[name][1]["leak"] < 1e-5


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_padded_batches_and_generation_are_unchanged(family, tmp_path):
    folder = long_memory_model(tmp_path, family)
    plain, fused = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    fuse_modules(fused)
    assert {is_fused(module) for module in fused.modules() if mixes_tokens(module)} == {True}
    ids = torch.randint(3, 259, (3, 12), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(12) >= torch.tensor([[0], [5], [1]])).long()}
    found, expected = (model(**inputs, use_cache=False).logits[:, 5:] for model in (fused, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=3, do_sample=False) for model in (fused, plain)))


def test_a_layer_that_computes_something_else_is_not_packed(tmp_path, capsys):
    # Our convolution knows only SiLU.
    folder = long_memory_model(tmp_path, "qwen3_5_text", hidden_act="gelu")
    run, trainer = build_trainer(folder, ROWS, tune="full")
    assert not trainer.model.packing.padding_free
    assert "Qwen3_5GatedDeltaNet could not be matched" in capsys.readouterr().err
    step = trainer.compute_gradients(0, [run.data.train[index] for index in range(len(ROWS))])
    assert_same_step(step, reference_step(load_reference(folder), ROWS))
