"""The batched experts against a loop over tokens, and experts that are separate modules."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from shardtune.layers.grouped_matmul import grouped_matmul
from shardtune.layers.routing import Routing
from tests.support.commands import run_ranks
from tests.support.families import tiny_family
from tests.support.first_step import assert_same_step, first_steps, reference_step


@pytest.mark.parametrize("seed", range(12))
def test_grouped_matmul_matches_each_token_alone(seed):
    pick, generator = random.Random(seed), torch.manual_seed(seed)
    experts, tokens, choices = pick.randint(3, 12), pick.choice([1, 7, 150]), pick.randint(1, 3)
    chosen = torch.multinomial(torch.rand(experts).pow(4).expand(tokens, -1), choices, generator=generator)
    frozen = torch.randn(experts, 5, 9, dtype=torch.float64)
    leaves = x, a, b = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((tokens, 9), (experts, 2, 9), (experts, 5, 2))
    ]
    kept = torch.rand(tokens, 9) > 0.3 if seed % 2 else torch.ones(tokens, 9)

    routing = Routing(chosen, experts, largest_group=pick.choice([1, 3, 99]))
    dropped = routing.dispatch(x * kept) if seed % 2 else None
    factors = a[routing.experts], b[routing.experts]
    rows = grouped_matmul(routing.dispatch(x), routing, lambda group: frozen[group.experts], 5, *factors, dropped)
    found = routing.combine(rows)
    expected = torch.einsum("tkoi,ti->tko", frozen[chosen], x) + torch.einsum("tkoi,ti->tko", (b @ a)[chosen], x * kept)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))


REMOTE_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

class Config(LlamaConfig):
    model_type = "listed_experts"

class Block(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.experts = torch.nn.ModuleList(LlamaMLP(config) for _ in range(4))

    def forward(self, x):
        return self.experts[int(x[0, :9].sum(0).argmax()) % 4](x)

class Model(LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Block(config)
"""


def test_ranks_that_use_different_expert_modules_reduce_the_same_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = {"__name__": __name__}
    exec(REMOTE_CODE, code)
    folder = tiny_family(tmp_path / "model", "llama")
    config = json.loads((folder / "config.json").read_text())
    model = code["Model"](code["Config"](**config | {"model_type": "listed_experts"}))
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "listed.py").write_text(REMOTE_CODE)
    config |= {
        "model_type": "listed_experts",
        "auto_map": {"AutoConfig": "listed.Config", "AutoModelForCausalLM": "listed.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    case = {"model": folder, "trust_remote_code": True}
    full, sharded, replicated = run_ranks(
        2, first_steps, [case | {"tune": "full"}, case | {"placement": {"shard_adapters": True}}, case]
    )[0]
    assert_same_step(full, reference_step(model.eval()))
    assert_same_step(sharded, replicated)


def test_dropout_on_experts_acts_and_depends_on_the_seed(tmp_path):
    case = {"model": tiny_family(tmp_path, "mixtral"), "lora_target_modules": ["w1", "w2", "w3"]}
    plain, dropped, again = run_ranks(1, first_steps, [case, *[case | {"lora_dropout": 0.5}] * 2])[0]
    assert dropped == again
    assert dropped["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-2)
