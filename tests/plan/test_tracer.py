"""What the tracer counts, against real tensors; and what it does with code that it cannot trace."""

from dataclasses import replace

import pytest
import torch
from torch.profiler import profile
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from shardtune.parallel.placement import Placement
from shardtune.plan.tracer import passes
from shardtune.plan.tracer.allocations import AllocationCounter, Usage
from shardtune.plan.tracer.sample_pack import PackSizes, sample_pack
from tests.support.commands import run_ranks
from tests.support.planner.planning import LLAMA_8B, plan_for, published

SHALLOW = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 16384}
ONE_EXAMPLE = {"gpu_type": "H100", "batch_size": 1}


def forward_and_backward(device):
    x = torch.ones(256, 512, device=device, requires_grad=True)
    weight = torch.ones(512, 2048, device=device, dtype=torch.bfloat16)
    gate, up = (x.to(torch.bfloat16) @ weight.float().mul_(2).bfloat16()).float().chunk(2, dim=1)
    torch.autograd.backward((gate.sigmoid() * up).T.contiguous().softmax(dim=0).sum())


def test_the_count_is_the_peak_of_real_tensors():
    counter, usage = AllocationCounter(None), Usage()
    # The second trace takes every result from the first one's.
    for _ in range(2):
        with counter.tracing(1000), counter.counting_in(usage):
            forward_and_backward("meta")
    with profile(profile_memory=True) as profiler:
        forward_and_backward("cpu")
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profiler.profiler.kineto_results.events()
        if event.name() == "[memory]"
    )
    assert usage.peak == pytest.approx(int(torch.tensor(changes)[:, 1].cumsum(0).max()), rel=0.01)
    assert usage.live == 0


@pytest.mark.parametrize("sizes", [(100, 100, 100, 1), (100, 100, 30, 4), (100, 190, 60, 4), (64, 64, 64, 9)], ids=str)
def test_a_sample_pack_has_the_sizes_that_were_asked_for(sizes):
    tokens, key_tokens, longest, sequences = sizes
    pack = sample_pack(PackSizes(*sizes), padding_free=True)
    lengths = [len(path) for path in pack.paths]
    assert (pack.input_ids.size, sum(lengths), len(lengths)) == (tokens, key_tokens, sequences)
    assert max(lengths) == min(longest, tokens - sequences + 1)


def test_a_clamp_in_a_layers_own_code_is_counted(tmp_path, monkeypatch):
    plain, forward = plan_for(tmp_path, SHALLOW, **ONE_EXAMPLE), LlamaDecoderLayer.forward

    def clamped(*args, **kwargs):
        return forward(*args, **kwargs).clamp(-1, 1)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", clamped)
    changed = plan_for(tmp_path, SHALLOW, **ONE_EXAMPLE)
    saved = [plan.estimator._training_peaks(plan.placement).saved for plan in (plain, changed)]
    assert saved[1] - saved[0] == 2 * 2048 * 4096 * 2


def test_a_model_that_needs_its_values_gets_a_larger_guess_and_a_note(tmp_path, monkeypatch):
    traced, forward = plan_for(tmp_path, SHALLOW, **ONE_EXAMPLE), LlamaDecoderLayer.forward

    def reading_values(layer, hidden, **kwargs):
        return forward(layer, hidden, **kwargs) * len(hidden.tolist())

    monkeypatch.setattr(LlamaDecoderLayer, "forward", reading_values)
    guessed = plan_for(tmp_path, SHALLOW, **ONE_EXAMPLE)
    assert "rough guess" in guessed.describe() and "rough guess" not in traced.describe()
    assert guessed.memory.tensor_bytes > traced.memory.tensor_bytes


def test_a_loop_over_tokens_is_traced_at_fewer_and_extended(tmp_path, monkeypatch):
    config = {"model_type": "mamba", "num_hidden_layers": 2, "hidden_size": 2048, "vocab_size": 512}
    whole = plan_for(tmp_path, config, max_length=128, **ONE_EXAMPLE)
    peaks = whole.estimator._training_peaks(whole.placement)
    monkeypatch.setattr(passes, "_MOST_OPERATORS", 6000)
    extended = plan_for(tmp_path, config, max_length=128, **ONE_EXAMPLE)
    activations = extended.estimator.inventory.activations
    assert (activations.failure, activations._most_traced_tokens) == (None, 32)
    assert extended.estimator._training_peaks(whole.placement).saved == pytest.approx(peaks.saved, rel=0.02)


def test_sizes_between_two_traces_lie_near_their_own_trace(tmp_path):
    activations = plan_for(tmp_path, SHALLOW, **ONE_EXAMPLE).estimator.inventory.activations
    run = replace(next(iter(activations._known)), sizes=PackSizes(3000, 3000, 1000, 3))
    assert activations.of(run).layers[0] == pytest.approx(activations._tracer.trace(run).layers[0], rel=0.02)


def test_layers_that_differ_are_traced_apart(shared_data, tmp_path):
    plan = plan_for(tmp_path, published(shared_data, "google--gemma-4-26B-A4B"), quantization="nf4", gpu_type="4090")
    inventory = plan.estimator.inventory
    assert plan.fits and inventory.activations.failure is None
    sliding, full = (next(iter(inventory.activations._known.values())).layers[inventory.layers[at]] for at in (0, 5))
    assert sliding.backward < full.backward
    assert plan.estimator.weights(Placement()).total.frozen == inventory.frozen_bytes


def test_qwen35_27b_fits_two_24_gib_gpus_at_32k_tokens(shared_data, tmp_path):
    options = {"quantization": "nf4", "max_length": 32768, "gpus": 2, "gpu_memory": "24GiB", "host_memory": "64GiB"}
    plan = plan_for(tmp_path, published(shared_data, "Qwen--Qwen3.5-27B"), **options)
    assert plan.fits and plan.estimator.inventory.activations.failure is None


def planned_and_allocated(folder):
    from shardtune.training.optimizer import Optimizer
    from tests.support.planner.simulation import build, first_of_ranks, take_step

    small = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    options = {"max_length": 128, "batch_size": 8, "compile": False, "precision": "fp32"}
    plan = plan_for(folder, SHALLOW | small | {"vocab_size": 512}, **options)
    with first_of_ranks(plan, torch.device("cuda", 0)) as ranks:
        root = build(plan, ranks)
        optimizer = Optimizer(root.model, plan.estimator.options, ranks)
        # The first step leaves cuBLAS's work space behind, which is most of so small a run.
        take_step(plan, root, optimizer)
        between_steps = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        take_step(plan, root, optimizer)
    peaks = plan.estimator._training_peaks(plan.placement)
    planned = max(peaks.last_forward, peaks.saved + peaks.loss, peaks.last_backward)
    return planned / (torch.cuda.max_memory_allocated() - between_steps)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA's allocator")
def test_the_trace_is_near_what_cudas_allocator_gives_out(tmp_path):
    (ratio,) = run_ranks(1, planned_and_allocated, tmp_path)
    assert 0.98 <= ratio <= 1.1
