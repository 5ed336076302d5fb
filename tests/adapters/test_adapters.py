"""Every kind of adapter, both ways: PEFT's continues here, and ours loads in PEFT."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import shardtune
from shardtune.layers import vocabulary
from tests.support.commands import run_ranks
from tests.support.families import tiny_family
from tests.support.first_step import ROWS, assert_same_step, first_steps, load_reference, reference_step

MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "gemma": ("gemma3_text", {}),
    "multimodal": ("gemma3", {}),
    "gpt2": ("gpt2", {}),
    "phi": ("phi", {}),
    "mixtral": ("mixtral", {}),
    "deepseek": ("deepseek_v3", {}),
    "gpt_oss": ("gpt_oss", {}),
}
BOTH = ["embed_tokens", "lm_head"]
TOKENS = ROWS[0]["input_ids"][-3:]
# The model, PEFT's settings, and the size to which its vocabulary is resized first.
FROM_PEFT = {
    "patterns": (
        "llama",
        {"rank_pattern": {"v_proj": 2, r"layers\.1\.mlp\.up_proj": 6}, "alpha_pattern": {"o_proj": 3}},
    ),
    "some layers": ("llama", {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]}),
    "dora": ("llama", {"use_dora": True}),
    "dora with biases": ("phi", {"use_dora": True, "use_rslora": True}),
    "conv1d": ("gpt2", {"fan_in_fan_out": True}),
    "dora on conv1d": ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
    "embedding and head": ("llama", {"target_modules": ["q_proj", *BOTH]}),
    "tied and scaled embedding": ("gemma", {"target_modules": ["q_proj", *BOTH]}),
    "saved modules": ("llama", {"modules_to_save": [*BOTH, "input_layernorm"]}),
    "saved and untied": ("tied", {"modules_to_save": BOTH}),
    "saved head alone": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved and kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("llama", {"trainable_token_indices": TOKENS}),
    "tokens of both": ("llama", {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[:2]}}),
    "tied tokens": ("gemma", {"trainable_token_indices": TOKENS}),
    "tied with other tokens": ("tied", {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[:2]}}),
    "tied and grown with a head adapter": ("tied", {"target_modules": ["q_proj", "lm_head"]}, 270),
    "grown": ("phi", {}, 270),
    "shrunk": ("tied", {}, 260),
    "grown and saved": ("llama", {"modules_to_save": BOTH}, 270),
    "grown with tokens": ("llama", {"trainable_token_indices": [*TOKENS, 269]}, 270),
    "grown with an adapter": ("llama", {"target_modules": ["q_proj", *BOTH]}, 270),
    "experts and routers": ("mixtral", {}),
    "one expert matrix": ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}),
    "vision tower": ("multimodal", {"target_modules": ["q_proj", "v_proj"]}),
}
OURS = {
    "dora": ("llama", {"use_dora": True}),
    "rslora": ("llama", {"use_rslora": True, "lora_r": 3}),
    "conv1d": ("gpt2", {"use_dora": True, "lora_target_modules": ["c_attn"]}),
    "embedding and head": ("gemma", {"lora_target_modules": ["all-linear", *BOTH]}),
    "saved modules": ("phi", {"lora_modules_to_save": [*BOTH, "input_layernorm", "fc1"]}),
    "saved and untied": ("tied", {"lora_modules_to_save": BOTH}),
    "saved beside a tower": ("multimodal", {"lora_modules_to_save": ["mlp", "lm_head"]}),
    "saved router with a buffer": ("deepseek", {"lora_modules_to_save": ["gate"]}),
    "saved experts": ("mixtral", {"lora_modules_to_save": ["experts"]}),
    "routers": ("mixtral", {"lora_target_modules": ["gate", "w1", "w2", "w3"]}),
    "dropout on experts": ("deepseek", {"lora_dropout": 1e-9}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: tiny_family(folder / name, family, **changes) for name, (family, changes) in MODELS.items()}


def write_peft_adapter(model, folder, settings, vocab_size=None):
    torch.manual_seed(1)
    base = load_reference(model, vocab_size=vocab_size)
    with torch.no_grad():
        # PEFT saves a resized or adapted embedding whole, and its copy is the one that counts.
        if vocab_size:
            base.get_input_embeddings().weight.mul_(1.2)
        defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        adapted = get_peft_model(base, LoraConfig(**defaults | settings))
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad and "vision" not in name:
                parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return folder


def steps_with_three_slabs(cases):
    vocabulary.SLAB_WEIGHTS = 6000
    return first_steps(cases)


def on_two_ranks(cases):
    """Every other case also shards its adapters, and recomputes."""
    sharded = {"placement": {"shard_adapters": True, "recompute_layers": 1}}
    # The reference takes one example at a time, so it cannot have a loss over the whole step.
    unbalanced = {"router_aux_loss_coef": 0}
    arguments = [case | unbalanced | (sharded if index % 2 else {}) for index, case in enumerate(cases.values())]
    return dict(zip(cases, run_ranks(2, steps_with_three_slabs, arguments)[0], strict=True))


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ROWS[0]["input_ids"]])).logits


@pytest.fixture(scope="module")
def continued(models, tmp_path_factory):
    cases = {}
    for name, (model, *settings) in FROM_PEFT.items():
        folder = tmp_path_factory.mktemp("peft")
        adapter = write_peft_adapter(models[model], folder / "adapter", *settings)
        cases[name] = {"model": models[model], "adapter": str(adapter), "output": folder / "ours"}
    return cases, on_two_ranks(cases)


@pytest.mark.parametrize("name", FROM_PEFT)
def test_an_adapter_of_peft_continues_and_loads_again(continued, name):
    case, step = (part[name] for part in continued)
    vocab_size = (*FROM_PEFT[name], None)[2]
    theirs = load_reference(case["model"], case["output"].parent / "adapter", vocab_size)
    assert_same_step(step, reference_step(theirs))
    torch.testing.assert_close(logits(load_reference(case["model"], case["output"], vocab_size)), logits(theirs))


@pytest.fixture(scope="module")
def started(models, tmp_path_factory):
    cases = {
        name: {"model": models[model], "output": tmp_path_factory.mktemp("ours"), **settings}
        for name, (model, settings) in OURS.items()
    }
    rounded = {f"{name} in bf16": case | {"precision": "bf16", "output": None} for name, case in cases.items()}
    return cases, on_two_ranks(cases | rounded)


@pytest.mark.parametrize("name", OURS)
def test_our_adapter_loads_in_peft(started, name):
    cases, steps = started
    assert_same_step(steps[name], reference_step(load_reference(cases[name]["model"], cases[name]["output"])))
    assert_same_step(steps[f"{name} in bf16"], steps[name], tolerance=0.1)


def logits_of_loaded_models(cases):
    vocabulary.SLAB_WEIGHTS = 6000
    models = (shardtune.load(str(case["model"]), adapter=str(case["output"]), precision="fp32") for case in cases)
    return [logits(model).numpy() for model in models]


def test_every_saved_adapter_gives_the_same_logits_here_and_in_peft(started, continued):
    cases = [*started[0].values(), *continued[0].values()]
    sizes = [None] * len(OURS) + [(*settings, None)[2] for settings in FROM_PEFT.values()]
    for case, size, found in zip(cases, sizes, run_ranks(1, logits_of_loaded_models, cases)[0], strict=True):
        expected = logits(load_reference(case["model"], case["output"], size))
        torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)


def test_what_would_be_ignored_or_misread_is_refused(models, tmp_path):
    def changed(name, config=(), tensors=()):
        folder = write_peft_adapter(models["llama"], tmp_path / name, {"target_modules": ["q_proj", "v_proj"]})
        path, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        path.write_text(json.dumps(json.loads(path.read_text()) | dict(config)))
        save_file(load_file(weights) | dict(tensors), weights)
        return str(folder)

    plain, stray = changed("plain"), "base_model.model.model.layers.9.mlp.up_proj.lora_A.weight"
    refused = {
        "lora_target_modules is ['k_proj']": {"adapter": plain, "lora_target_modules": ["k_proj"]},
        "lora_target_modules is ['all-linear']": {"adapter": plain, "lora_target_modules": ["all-linear"]},
        "lora_modules_to_save is ['norm']": {"adapter": plain, "lora_modules_to_save": ["norm"]},
        "bias = 'all'": {"adapter": changed("bias", {"bias": "all"})},
        "'pissa_niter_4'": {"adapter": changed("pissa", {"init_lora_weights": "pissa_niter_4"})},
        f"no place for {stray}": {"adapter": changed("stray", tensors={stray: torch.ones(4, 64)})},
        "has shape [4, 64], not [5, 64]": {"adapter": changed("rank", {"r": 5})},
        "use_dora cannot": {"use_dora": True, "lora_target_modules": BOTH},
        "DoRA on experts": {"model": models["mixtral"], "use_dora": True},
        "names 'qproj'": {"lora_target_modules": ["qproj"]},
        "nothing gets an adapter": {"lora_target_modules": ["q_proj"], "lora_modules_to_save": ["self_attn"]},
    }
    agreeing = {"adapter": plain, "lora_target_modules": ["v_proj", "q_proj"]}
    cases = [{"model": models["llama"]} | case for case in (*refused.values(), agreeing)]
    *results, accepted = run_ranks(1, first_steps, cases)[0]
    for words, result in zip(refused, results, strict=True):
        assert result.get("error", "").startswith("UserError") and words in result["error"], (words, result)
    assert "error" not in accepted
