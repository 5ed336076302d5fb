"""Tiny checkpoints with the configs and tensor names that publishers use, where those are out of the ordinary.

Each function of `LAYOUTS` fills a folder and returns two more: the stand-in, and a plain model with the same values.
"""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import quantized
from tests.support.families import tiny_family
from tests.support.models import TINY, byte_tokenizer, randomize, tiny_model
from tests.support.quantized import FORMATS

LAYOUTS = {}
_TEXT = TINY | {"intermediate_size": 128}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def layout(function):
    LAYOUTS[function.__name__] = function
    return function


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def quantized_twin(dense, settings, store):
    """Write `dense` again beside itself, and give it the values that the twin stands for.

    `store(key, tensor)` returns the tensors to store in its place and their values, or None to keep it.
    """
    folder, values, stored = (
        shutil.copytree(dense, dense.with_name("model")),
        load_file(dense / "model.safetensors"),
        {},
    )
    for key, tensor in values.items():
        tensors, decoded = store(key, tensor) or ({key: tensor}, tensor)
        stored |= {name: part.contiguous().clone() for name, part in tensors.items()}
        values[key] = decoded.contiguous().clone()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(values, dense / "model.safetensors", {"format": "pt"})
    if settings:
        edit_config(folder, lambda config: config.update(quantization_config=settings))
    return folder, dense


def encoded(module, weight, encode):
    """The tensors of the linear layer `module`, and its values. Without `encode` it stays in floating point."""
    tensors, values = encode(weight.contiguous()) if encode else ({".weight": weight}, weight)
    return {module + suffix: tensor for suffix, tensor in tensors.items()}, values.float()


def linears(encoders):
    """A `store` that encodes each linear layer by the first of these patterns that it matches."""

    def store(key, tensor):
        encode = next((encode for pattern, encode in encoders.items() if re.search(pattern, key)), None)
        return encoded(key.removesuffix(".weight"), tensor, encode) if encode and tensor.ndim == 2 else None

    return store


def one_by_one(encoder_of, inputs_first=False):
    """A `store` that writes fused experts as linear layers. `encoder_of` takes such a layer's name."""

    def store(key, tensor):
        if not (match := _FUSED.fullmatch(key)):
            return None
        names, stored, experts = match[2].split("_"), {}, []
        for expert, matrix in enumerate(tensor.mT if inputs_first else tensor):
            modules = [f"{match[1]}.{expert}.{name}_proj" for name in names]
            pairs = zip(modules, matrix.chunk(len(names)), strict=True)
            parts = [encoded(module, weight, encoder_of(module)) for module, weight in pairs]
            stored |= {name: part for tensors, _ in parts for name, part in tensors.items()}
            experts.append(torch.cat([values for _, values in parts]))
        return stored, torch.stack(experts).mT if inputs_first else torch.stack(experts)

    return store


def _multimodal(folder, model_type, **config):
    randomize(AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **config))).save_pretrained(
        folder
    )
    byte_tokenizer().save_pretrained(folder)
    return folder


def _qwen3_5(folder):
    text = _TEXT | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": _MROPE}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    return _multimodal(folder, "qwen3_5", text_config=text | {"linear_num_value_heads": 4}, vision_config=_QWEN_VISION)


def _qwen3_vl_moe(folder):
    """Published with its experts' inputs first."""
    text = _TEXT | _EXPERTS | {"num_experts": 4, "rope_parameters": _MROPE}
    _multimodal(folder, "qwen3_vl_moe", text_config=text, vision_config=_QWEN_VISION | {"deepstack_visual_indexes": []})
    tensors = load_file(folder / "model.safetensors")
    for key in filter(_FUSED.fullmatch, tensors):
        if tensors[key].shape[2 if "down" in key else 1] != 64:
            tensors[key] = tensors[key].mT.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _llama4(folder):
    # Its down projections are square, so that no shape gives a wrong orientation away.
    return tiny_model(folder, "llama4_text", num_local_experts=4, intermediate_size=64, intermediate_size_mlp=64)


def _stacks(encode, suffixes, inputs_first=True):
    """A `store` that encodes each expert, and stacks their tensors again under the `suffixes` of a bare parameter."""

    def store(key, tensor):
        if tensor.ndim != 3:
            return None

        def stack(parts):
            return torch.stack([part.t() if inputs_first else part for part in parts])

        experts, values = zip(
            *(encode(matrix.t().contiguous() if inputs_first else matrix) for matrix in tensor), strict=True
        )
        return {key + new: stack([each[old] for each in experts]) for old, new in suffixes.items()}, stack(values)

    return store


@layout
def modelopt_mixed_with_a_quantized_head(folder):
    """Its settings are in hf_quant_config.json alone, under names that the text model does not have."""
    by_algorithm = {r"language_model.*self_attn": "FP8", r"lm_head|language_model.*mlp": "NVFP4"}
    encoders = {pattern: quantized.modelopt(name)[1] for pattern, name in by_algorithm.items()}
    model, dense = quantized_twin(_qwen3_5(folder / "dense"), None, linears(encoders))
    modules = [
        key.removesuffix(".weight_scale") for key in load_file(model / "model.safetensors") if key.endswith("_scale")
    ]
    layers = {name: {"quant_algo": "FP8" if "self_attn" in name else "W4A16_NVFP4"} for name in modules}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (model / "hf_quant_config.json").write_text(json.dumps(settings))
    return model, dense


@layout
def compressed_tensors_mixed(folder):
    formats = {"mlp": quantized.microscaled("nvfp4-pack-quantized"), "self_attn": FORMATS["ct-fp8"]}
    groups = {
        part: config["config_groups"]["group_0"]
        | {"targets": [rf"re:model\.language_model.*{part}"], "format": config["format"]}
        for part, (config, _) in formats.items()
    }
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    encoders = {f"language_model.*{part}": encode for part, (_, encode) in formats.items()}
    return quantized_twin(_qwen3_5(folder / "dense"), settings, linears(encoders))


@layout
def auto_round_with_layers_of_their_own(folder):
    settings, encode = quantized.auto_rounded("auto_round:auto_gptq", quantized.gptq(sym=True))
    overrides = {
        "model.layers.0.mlp.down_proj": {"bits": 8},
        r".*self_attn\.[qk]_proj": {"bits": 16, "data_type": "fp"},
    }
    encoders = {r"0\.mlp\.down": quantized.gptq(8, sym=True)[1], "[qk]_proj": None, "layers": encode}
    dense = tiny_model(folder / "dense", intermediate_size=128)
    return quantized_twin(dense, settings | {"extra_config": overrides}, linears(encoders))


@layout
def unsloth_gemma3_with_a_layer_in_16_bits(folder):
    vision = _VISION | {"image_size": 28, "patch_size": 14}
    dense = _multimodal(folder / "dense", "gemma3", text_config=_TEXT, vision_config=vision, mm_tokens_per_image=4)
    settings, encode = quantized.bnb4(nested=True)
    skipped = {"llm_int8_skip_modules": ["lm_head", "vision_tower", "language_model.model.layers.1.mlp"]}
    return quantized_twin(dense, settings | skipped, linears({r"language_model.*layers\.(?!1\.mlp)": encode}))


@layout
def unsloth_gpt_oss(folder):
    """Each expert is a linear layer in a list, and the router holds one."""
    dense = tiny_model(folder / "dense", "gpt_oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=64)
    edit_config(dense, lambda config: config.update(transformers_version="4.56.0"))
    settings, encode = quantized.bnb4(nested=True)

    def store(key, tensor):
        if key.endswith("_proj_bias"):
            return {f"{key.removesuffix('_bias')}s.{index}.bias": row for index, row in enumerate(tensor)}, tensor
        if tensor.ndim == 3:
            parts = [encoded(f"{key}s.{index}", matrix.T, encode) for index, matrix in enumerate(tensor)]
            stored = {name: part for tensors, _ in parts for name, part in tensors.items()}
            return stored, torch.stack([values.T for _, values in parts])
        if ".router." in key:
            return {key.replace(".router.", ".router.linear."): tensor}, tensor
        return linears({"_proj": encode})(key, tensor)

    return quantized_twin(dense, settings, store)


@layout
def qwen3_vl_moe_fused_fp8(folder):
    settings, encode = quantized.fp8((32, 32))
    store = _stacks(encode, {".weight": "", ".weight_scale_inv": "_scale_inv"})
    return quantized_twin(_qwen3_vl_moe(folder / "dense"), settings | {"ignored_layers": ["self_attn"]}, store)


@layout
def qwen3_vl_moe_awq_one_by_one(folder):
    settings, encode = FORMATS["awq"]
    store = one_by_one(lambda _: encode, inputs_first=True)
    return quantized_twin(_qwen3_vl_moe(folder / "dense"), settings | {"modules_to_not_convert": ["self_attn"]}, store)


@layout
def llama4_one_by_one_with_a_layer_in_16_bits(folder):
    settings, encode = FORMATS["ct-int4"]
    ignored = {"ignore": ["re:.*(self_attn|shared_expert)", r"re:model\.layers\.1\."]}
    store = one_by_one(lambda name: None if "layers.1." in name else encode, inputs_first=True)
    return quantized_twin(_llama4(folder / "dense"), settings | ignored, store)


@layout
def llama4_fused_nvfp4(folder):
    settings, encode = FORMATS["nvfp4"]
    store = _stacks(encode, {".weight": "", ".weight_scale": "_weight_scale", ".weight_scale_2": "_weight_scale_2"})
    return quantized_twin(_llama4(folder / "dense"), settings | {"ignore": ["*self_attn*", "*shared_expert*"]}, store)


@layout
def llama4_fused_fp8(folder):
    settings, encode = quantized.fp8((32, 32))
    store = _stacks(encode, {".weight": "", ".weight_scale_inv": "_scale_inv"})
    return quantized_twin(
        _llama4(folder / "dense"), settings | {"ignored_layers": ["self_attn", "shared_expert"]}, store
    )


@layout
def gemma4_nvfp4_one_by_one(folder):
    settings, encode = FORMATS["nvfp4"]
    dense = tiny_family(folder / "dense", "gemma4_text", hidden_size_per_layer_input=0)
    ignored = {"ignore": ["model.layers.*.self_attn*", "model.layers.*.mlp*"]}
    return quantized_twin(dense, settings | ignored, one_by_one(lambda _: encode))


@layout
def experts_quantized_in_different_ways(folder):
    """No config could say so. One fused matrix has one format, so these are held decoded."""
    settings, encode = FORMATS["ct-int4"]
    store = one_by_one(lambda name: None if "experts.2." in name else encode, inputs_first=True)
    return quantized_twin(_llama4(folder / "dense"), settings | {"ignore": ["re:.*"]}, store)


@layout
def mistral_small_3_with_an_unmentioned_head(folder):
    text, vision = _TEXT | {"model_type": "mistral", "sliding_window": None}, _VISION | {"model_type": "pixtral"}
    dense = _multimodal(folder / "dense", "mistral3", text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = shutil.copytree(dense, folder / "model")
    edit_config(
        model, lambda config: [part.pop("tie_word_embeddings", None) for part in (config, config["text_config"])]
    )
    return model, dense


@layout
def kimi_k2_with_mxfp4_experts(folder):
    settings, encode = quantized.microscaled("mxfp4-pack-quantized")
    dense = tiny_family(folder / "dense", "deepseek_v3", moe_intermediate_size=32)
    ignored = {"ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]}
    model, _ = quantized_twin(dense, settings | ignored, linears({r"\.experts\.": encode}))
    own_code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_config(model, lambda config: config.update(model_type="kimi_k2", auto_map=own_code))
    return model, dense
