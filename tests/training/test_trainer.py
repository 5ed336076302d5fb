"""What the step offers to code that is built on it: per-token values, independent calls, and settings of its own."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from shardtune.adapters.lora import lora_disabled
from shardtune.config.options import Options
from shardtune.data.packs import build_pack
from shardtune.kernels.compiled import _Compiled
from shardtune.parallel.ranks import join_ranks
from shardtune.training.objectives.interface import Objective
from shardtune.training.optimizer import Optimizer
from tests.support.commands import run_ranks
from tests.support.families import tiny_family
from tests.support.first_step import ROWS, build_trainer, load_reference, move_adapters

pytestmark = pytest.mark.gpu
RANKS = [1, pytest.param(2, marks=pytest.mark.two_gpus)]


def token_weights(length):
    return np.linspace(-1, 2, length)


class WeightedTokens(Objective):
    def sums(self, scores):
        return [-(scores.column("weight") * scores.token_logprobs).sum()]


def weighted_loss(model):
    run, trainer = build_trainer(model, placement={"pack_tokens": 40})
    trainer.objective_class = WeightedTokens
    examples = [
        replace(
            example, sequences=tuple(replace(s, columns={"weight": token_weights(len(s))}) for s in example.sequences)
        )
        for example in run.data.train
    ]
    return trainer.compute_gradients(0, examples)["loss"]


@pytest.mark.parametrize("ranks", RANKS)
def test_an_objective_reads_a_column_at_each_trained_token(llama, ranks):
    reference, total, count = load_reference(llama), 0, 0
    for row in ROWS:
        ids, labels = torch.tensor(row["input_ids"]), torch.tensor(row["labels"])
        losses = torch.nn.functional.cross_entropy(reference(ids[None]).logits[0, :-1], labels[1:], reduction="none")
        total += losses.detach().numpy() @ token_weights(len(ids))[1:]
        count += int((labels[1:] != -100).sum())
    assert run_ranks(ranks, weighted_loss, llama) == [pytest.approx(total / count, abs=1e-4)] * ranks


def gradients_apart_and_interleaved(model):
    run, trainer = build_trainer(model, placement={"recompute_layers": 99, "mlp_tokens": 8})
    move_adapters(trainer)
    packs = [build_pack(list(run.data.train), chosen, trainer.model.packing) for chosen in ([0, 1], [2])]

    def gradient(losses):
        trainer.optimizer.zero_gradients()
        for loss in losses:
            loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in trainer.optimizer.parameters.values()]).tolist()

    return gradient(trainer.model(pack).sum() for pack in packs), gradient([trainer.model(p).sum() for p in packs])


def test_two_forward_passes_before_a_backward_pass_do_not_mix(llama):
    [(apart, interleaved)] = run_ranks(1, gradients_apart_and_interleaved, llama)
    torch.testing.assert_close(interleaved, apart, atol=1e-5, rtol=1e-5)


PROMPT, GREEDY = torch.tensor([ROWS[0]["input_ids"]]), {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}


def logits_of_a_reply(model):
    output = model.generate(PROMPT.to(model.device), **GREEDY, output_logits=True, return_dict_in_generate=True)
    return torch.cat(output.logits).tolist()


def generated_between_steps(model):
    run, trainer = build_trainer(model)
    before = trainer.compute_gradients(0, list(run.data.train))
    logits = logits_of_a_reply(trainer.prepared.model)
    assert trainer.compute_gradients(0, list(run.data.train)) == pytest.approx(before)
    return logits


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
def test_the_model_that_trains_on_packs_generates_with_a_cache(family, tmp_path):
    folder = tiny_family(tmp_path, family)
    [found] = run_ranks(1, generated_between_steps, folder)
    torch.testing.assert_close(found, logits_of_a_reply(load_reference(folder)), atol=1e-4, rtol=1e-4)


def logprobs_with_adapters_on_and_off(model, settings):
    run, trainer = build_trainer(model, **settings)
    examples = list(run.data.train)
    fresh = trainer.compute_logprobs(examples).tolist()
    move_adapters(trainer)
    with lora_disabled(trainer.model):
        disabled = trainer.compute_logprobs(examples).tolist()
    return fresh, disabled, trainer.compute_logprobs(examples).tolist()


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_moe", {"lora_target_modules": ["all-linear", "embed_tokens", "lm_head"]}), ("llama", {"use_dora": True})],
)
def test_every_kind_of_adapter_switches_off(family, settings, ranks, tmp_path):
    fresh, disabled, enabled = run_ranks(
        ranks, logprobs_with_adapters_on_and_off, tiny_family(tmp_path, family), settings
    )[0]
    assert disabled == pytest.approx(fresh, abs=1e-4)
    assert enabled != pytest.approx(fresh, abs=1e-2)


def compiled_calls_of_two_models(model):
    trainers = [build_trainer(model, placement={"compile": compile}, quantization="nf4") for compile in (True, False)]
    counts = []
    for run, trainer in trainers:
        with patch.object(_Compiled, "__call__", autospec=True) as call:
            call.side_effect = lambda kernel, *args: kernel._function(*args)
            trainer.compute_gradients(0, list(run.data.train))
        counts.append(call.call_count)
    return counts


def test_each_model_keeps_its_own_kernel_settings(llama):
    [(compiled, eager)] = run_ranks(1, compiled_calls_of_two_models, llama)
    assert compiled > 0 == eager


def two_layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))


def norm_over_two_meshes():
    ranks = join_ranks()
    model = two_layers().to(ranks.device)
    for layer, shape in zip(model, [(1, 2), (2, 1)], strict=True):
        fully_shard(layer, mesh=init_device_mesh(ranks.device.type, shape, mesh_dim_names=("replicate", "shard")))
    optimizer = Optimizer(model, Options(precision="fp32"), ranks)
    model(torch.full((1, 5), 1.0 + ranks.rank, device=ranks.device)).square().sum().backward()
    return float(ranks.sum(optimizer.reduce_gradients()).sqrt())


@pytest.mark.two_gpus
def test_each_parameters_norm_is_taken_over_its_own_mesh():
    model = two_layers()
    model(torch.tensor([[1.0] * 5, [2.0] * 5])).square().sum().backward()
    expected = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert run_ranks(2, norm_over_two_meshes) == [pytest.approx(float(expected), rel=1e-5)] * 2
