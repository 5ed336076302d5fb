"""Tiny checkpoints in every quantized format. Outside libraries write the tensors and say what they decode to."""

import functools
import importlib
import json
import shutil
import sys
import types
import zlib
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import tiny_model

# GPTQ packs 32 rows or columns at a time. 160 leaves a short last group, and NF4 blocks that straddle rows.
SIZES = {"intermediate_size": 160}


@functools.cache
def auto_round(module):
    """One module of auto-round, without its package initializers, which patch Transformers."""
    root = Path(find_spec("auto_round").submodule_search_locations[0])
    for package in ("", ".utils", ".export", ".export.export_to_awq"):
        name = "auto_round" + package
        if name not in sys.modules:
            sys.modules[name] = stub = types.ModuleType(name)
            stub.__path__ = [str(root.joinpath(*package.split(".")))]
            stub.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
            stub.__spec__.submodule_search_locations = stub.__path__
            stub.get_packing_device = lambda device: "cpu"
    return importlib.import_module(module)


def _linear(weight):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight.data = weight.float()
    return linear


def _grid(weight, bits, rows, columns):
    """A scale and a zero point (never 0) for each block of `rows` by `columns` weights."""
    blocks = torch.nn.functional.max_pool2d(weight.float().abs()[None], (rows, columns), ceil_mode=True)[0]
    middle = 2 ** (bits - 1)
    return blocks / middle, middle + torch.randint(-1, 2, blocks.shape)


def bnb4(kind="nf4", nested=False, storage=torch.uint8, block=64):
    def encode(weight):
        from bitsandbytes import functional

        packed, state = functional.quantize_4bit(
            weight.float(), blocksize=block, compress_statistics=nested, quant_type=kind, quant_storage=storage
        )
        tensors = {f".weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
        unpadded = packed.view(-1).view(torch.uint8)[: (weight.numel() + 1) // 2, None]
        # Left alone, bitsandbytes compiles a decoder for each odd shape.
        with torch.compiler.set_stance("force_eager"):
            values = functional.dequantize_4bit(unpadded, state)
        return tensors | {".weight": packed}, values.view(weight.shape)

    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    return config | {"bnb_4bit_use_double_quant": nested}, encode


def bnb8():
    def encode(weight):
        from bitsandbytes import functional

        codes, absmax, _ = functional.int8_vectorwise_quant(weight.half())
        tensors = {".weight": codes, ".SCB": absmax, ".weight_format": torch.tensor(0, dtype=torch.uint8)}
        return tensors, functional.int8_vectorwise_dequant(codes, absmax)

    return {"quant_method": "bitsandbytes", "load_in_8bit": True}, encode


def gptq(bits=4, group=32, v2=False, desc_act=False, sym=False):
    def encode(weight):
        layers = auto_round("auto_round_extension.torch.qlinear_torch" + ("" if v2 else "_zp"))
        rows, columns = weight.shape
        shuffled = torch.randperm(columns)
        scales, zeros = _grid(weight, bits, 1, columns if group < 0 else group)
        zeros = torch.full_like(zeros, 2 ** (bits - 1)) if sym else zeros
        tensors, values = [], []
        # The oracle's activation order reads no more outputs than inputs, so it gets 32 rows at a time.
        for start in range(0, rows, 32):
            part = slice(start, start + 32)
            layer = layers.QuantLinear(bits, group, columns, 32, bias=False, g_idx=True)
            layer.device = "cpu"
            layer.pack(_linear(weight[part]), scales[part], zeros[part].float())
            if desc_act:
                layer.g_idx = layer.g_idx[shuffled]
            tensors.append({name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")})
            layer.scales = layer.scales.float()
            values.append(layer(torch.eye(columns)).T)
        stored = {f".{name}": torch.cat([part[name] for part in tensors], dim=1) for name in tensors[0]}
        return stored | {".g_idx": layer.g_idx}, torch.cat(values)

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act, "sym": sym}
    return config | {"checkpoint_format": "gptq_v2" if v2 else "gptq"}, encode


def awq(group=32):
    def encode(weight):
        library = auto_round("auto_round.export.export_to_awq.utils")
        rows, columns = weight.shape
        scales = _grid(weight, 4, 1, group)[0].T.half().contiguous()
        words, zeros = (
            torch.randint(-(2**31), 2**31, (count, rows // 8), dtype=torch.int32) for count in (columns, len(scales))
        )
        values = library.dequantize_gemm(words, zeros, scales.float(), 4, group).T
        return {".qweight": words, ".qzeros": zeros, ".scales": scales}, values

    return {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}, encode


def compressed(layout="pack-quantized", **scheme):
    def encode(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

        compressor = BaseCompressor.get_value_from_registry(layout)
        arguments = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**scheme))
        blocks = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, scheme.get("group_size"))}
        scale, zero = _grid(weight, scheme["num_bits"], *blocks.get(scheme["strategy"], scheme.get("block_structure")))
        state = {"weight": weight.float(), "weight_scale": scale[0] if scheme["strategy"] == "tensor" else scale}
        if not scheme.get("symmetric", True):
            state["weight_zero_point"] = (zero - 2 ** (scheme["num_bits"] - 1)).to(torch.int8)
        tensors = compressor.compress(state, arguments)
        return {f".{key}": value for key, value in tensors.items()}, compressor.decompress(tensors, arguments)["weight"]

    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": groups,
        "ignore": ["lm_head"],
    }, encode


def fp8(block=(128, 128)):
    _, encode_blocks = compressed("float-quantized", num_bits=8, type="float", strategy="block", block_structure=block)

    def encode(weight):
        tensors, values = encode_blocks(weight)
        return {".weight": tensors[".weight"], ".weight_scale_inv": tensors[".weight_scale"]}, values

    return {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": "dynamic"}, encode


def mxfp4():
    def encode(weight):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts, columns, rows = weight.shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    return {"quant_method": "mxfp4"}, encode


def microscaled(layout):
    """NVFP4, MXFP4 or MXFP8, as compressed-tensors stores them."""
    is_nvfp4, bits = layout.startswith("nvfp4"), int(layout[4])
    scheme = {"num_bits": bits, "type": "float", "strategy": "tensor_group" if is_nvfp4 else "group"}
    scheme |= {"group_size": 16} if is_nvfp4 else {"group_size": 32, "scale_dtype": "torch.uint8"}

    def encode(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.mx_utils import decompress_mx_scale
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
        from compressed_tensors.quantization.lifecycle.forward import dequantize

        arguments = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**scheme))
        largest = weight.float().unflatten(1, (-1, scheme["group_size"])).abs().amax(-1) / (6 if bits == 4 else 448)
        state = {"weight": weight.float(), "weight_scale": largest.log2().ceil().exp2()}
        if is_nvfp4:
            # A power of two, so that dividing by it and multiplying by its reciprocal agree to the bit.
            state["weight_global_scale"] = (448 / largest.max()).log2().floor().exp2()[None]
            state["weight_scale"] = (largest * state["weight_global_scale"]).to(torch.float8_e4m3fn).float()
        tensors = BaseCompressor.get_value_from_registry(layout).compress(state, arguments)
        # The library's `decompress` takes these steps in bf16.
        codes = tensors["weight"] if bits == 8 else unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape)
        scale = tensors["weight_scale"] if is_nvfp4 else decompress_mx_scale(tensors["weight_scale"])
        values = dequantize(
            codes.float(), scale.float(), args=arguments.weights, global_scale=tensors.get("weight_global_scale")
        )
        return {f".{key}": value for key, value in tensors.items()}, values

    return compressed(layout, **scheme)[0], encode


def modelopt(algorithm):
    """Model Optimizer's names for what compressed-tensors encodes. A check in `benchmarks` uses the real one."""
    layouts = {"NVFP4": "nvfp4-pack-quantized", "MXFP4": "mxfp4-pack-quantized", "MXFP8": "mxfp8-quantized"}
    by_tensor = compressed("float-quantized", num_bits=8, type="float", strategy="tensor")
    _, encode_values = by_tensor if algorithm == "FP8" else microscaled(layouts[algorithm])

    def encode(weight):
        tensors, values = encode_values(weight)
        codes = tensors.get(".weight", tensors.get(".weight_packed"))
        scale = tensors[".weight_scale"]
        stored = {".weight": codes, ".weight_scale": scale[0] if algorithm == "FP8" else scale}
        if algorithm == "NVFP4":
            stored[".weight_scale_2"] = 1 / tensors[".weight_global_scale"][0]
        return stored, values

    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}, encode


def deepseek_fp4():
    """DeepSeek-V4's experts, as Transformers decodes them."""

    def encode(weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        codes = torch.randint(-128, 128, (len(weight), weight.shape[1] // 2), dtype=torch.int8)
        scales = torch.randint(120, 124, (len(weight), weight.shape[1] // 32), dtype=torch.uint8)
        scales = scales.view(torch.float8_e8m0fnu)
        return {".weight": codes, ".scale": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)

    return {"quant_method": "fp8", "expert_dtype": "fp4"}, encode


def auto_rounded(packing, format):
    config, encode = format
    settings = {"bits": config["bits"], "group_size": config["group_size"], "sym": config.get("sym", False)}
    return {"quant_method": "auto-round", "packing_format": packing} | settings, encode


FORMATS = {
    "bnb-nf4": bnb4(),
    "bnb-fp4": bnb4("fp4", block=128),
    "bnb-nf4-nested": bnb4(nested=True, storage=torch.bfloat16),
    "bnb-int8": bnb8(),
    "gptq": gptq(),
    "gptq-2bit": gptq(2, 64),
    "gptq-3bit": gptq(3, 64),
    "gptq-8bit": gptq(8, -1),
    "gptq-v2": gptq(v2=True),
    "gptq-act-order": gptq(desc_act=True),
    "awq": awq(),
    "ct-int4": compressed(num_bits=4, strategy="group", group_size=32),
    "ct-int3-asymmetric": compressed(num_bits=3, strategy="group", group_size=32, symmetric=False),
    "ct-int8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "ct-fp8": compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "fp8": fp8((48, 48)),
    "mxfp4": mxfp4(),
    "nvfp4": modelopt("NVFP4"),
}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def quantize_checkpoint(dense, quantized, format):
    """Write `dense` again at `quantized`, and change `dense` to the values that the result decodes to."""
    config, encode = FORMATS[format] if isinstance(format, str) else format
    values, stored = load_file(dense / "model.safetensors"), {}
    for key, weight in values.items():
        if config["quant_method"] == "mxfp4":
            chosen = weight.ndim == 3
        else:
            chosen = weight.ndim == 2 and (".layers." in key or ".h." in key) and not key.endswith(".gate.weight")
        if not chosen:
            stored[key] = weight
            continue
        with torch.random.fork_rng():
            # One seed for each attention block, MLP or expert: layers with one input have one activation order.
            torch.manual_seed(zlib.crc32(key.rsplit(".", 2)[0].encode()))
            tensors, decoded = encode(weight)
        values[key] = decoded.float().contiguous()
        stored |= {key.removesuffix(".weight") + suffix: tensor.contiguous() for suffix, tensor in tensors.items()}
    shutil.copytree(dense, quantized)
    save_file(values, dense / "model.safetensors", {"format": "pt"})
    save_file(stored, quantized / "model.safetensors", {"format": "pt"})
    edit_json(quantized / "config.json", quantization_config=config)


def quantized_model(folder, format, model_type=None, **config):
    """The folders of a tiny model in one of `FORMATS`, and of an fp32 model with the same values."""
    if format == "mxfp4":
        model_type, config = "gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2} | config
    dense = tiny_model(folder / "dense", model_type or "llama", **SIZES | config)
    quantize_checkpoint(dense, folder / "quantized", format)
    return folder / "quantized", dense


def qwen1_model(folder, format=None, **config):
    """The folders of a tiny first-generation Qwen, plain or in one of `FORMATS`, and of the Qwen2 equal to it."""
    qwen2 = tiny_model(folder / "qwen2", "qwen2", **SIZES | {"num_key_value_heads": 4} | config)
    sizes, tensors = json.loads((qwen2 / "config.json").read_text()), load_file(qwen2 / "model.safetensors")
    sources = {
        "transformer.wte.weight": ["model.embed_tokens.weight"],
        "transformer.ln_f.weight": ["model.norm.weight"],
        "lm_head.weight": ["lm_head.weight"],
    }
    in_layer = {
        "ln_1.weight": ["input_layernorm.weight"],
        "ln_2.weight": ["post_attention_layernorm.weight"],
        "attn.c_attn.weight": [f"self_attn.{third}_proj.weight" for third in "qkv"],
        "attn.c_attn.bias": [f"self_attn.{third}_proj.bias" for third in "qkv"],
        "attn.c_proj.weight": ["self_attn.o_proj.weight"],
        "mlp.w1.weight": ["mlp.up_proj.weight"],
        "mlp.w2.weight": ["mlp.gate_proj.weight"],
        "mlp.c_proj.weight": ["mlp.down_proj.weight"],
    }
    for layer in range(sizes["num_hidden_layers"]):
        for key, names in in_layer.items():
            sources[f"transformer.h.{layer}.{key}"] = [f"model.layers.{layer}.{name}" for name in names]
    plain = shutil.copytree(qwen2, folder / "qwen1")
    fused = {key: torch.cat([tensors[name] for name in names]) for key, names in sources.items()}
    save_file(fused, plain / "model.safetensors", {"format": "pt"})
    original = {key: sizes[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")}
    original |= {
        "model_type": "qwen",
        "architectures": ["QWenLMHeadModel"],
        "auto_map": {"AutoModelForCausalLM": "modeling_qwen.QWenLMHeadModel"},
        "torch_dtype": "float32",
        "intermediate_size": 2 * sizes["intermediate_size"],
        "kv_channels": sizes["head_dim"],
        "layer_norm_epsilon": sizes["rms_norm_eps"],
        "rotary_emb_base": sizes["rope_parameters"]["rope_theta"],
        "seq_length": sizes["max_position_embeddings"],
        "no_bias": True,
    }
    (plain / "config.json").write_text(json.dumps(original))
    if format is None:
        return plain, qwen2
    quantize_checkpoint(plain, folder / "quantized", format)
    fused = load_file(plain / "model.safetensors")
    for key, names in sources.items():
        tensors |= {name: part.clone() for name, part in zip(names, fused[key].chunk(len(names)), strict=True)}
    save_file(tensors, qwen2 / "model.safetensors", {"format": "pt"})
    return folder / "quantized", qwen2
