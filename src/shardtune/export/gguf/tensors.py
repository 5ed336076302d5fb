"""The trained model as one GGUF file for llama.cpp and Ollama."""

import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor
from transformers import PreTrainedConfig

from shardtune.console import notice
from shardtune.errors import UserError
from shardtune.export.gguf.tokens import Vocabulary, add_tokenizer
from shardtune.export.merge import TrainedModel
from shardtune.export.rounding import TooLargeError, rounded
from shardtune.export.status import tracked
from shardtune.export.writer import row_ranges

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_KINDS = {"bf16": Kind.BF16, "fp16": Kind.F16, "q8_0": Kind.Q8_0}
# What llama.cpp assumes.
_YARN = {"attention_factor": None, "mscale_all_dim": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_FLOAT_TYPES = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_FP16_MAX = torch.finfo(torch.float16).max


def check_architecture(config: PreTrainedConfig) -> None:
    """Refuse what llama.cpp would run as another model than the one trained."""
    if config.model_type not in _ARCHITECTURES:
        reason = f"is written for {', '.join(_ARCHITECTURES)}, and this model is {config.model_type}"
    elif (rope := config.rope_parameters["rope_type"]) not in ("default", "linear", "yarn", "llama3"):
        reason = f"cannot express {rope} RoPE"
    elif rope == "yarn" and any(config.rope_parameters.get(key) not in (None, usual) for key, usual in _YARN.items()):
        reason = "cannot express these YaRN settings"
    elif config.hidden_act != "silu":
        reason = f"cannot express the activation {config.hidden_act}"
    elif config.model_type != "mistral" and "sliding_attention" in getattr(config, "layer_types", ()):
        reason = "cannot express this model's sliding windows"
    else:
        return
    raise UserError(f"--format gguf {reason}. Export it as merged, and try llama.cpp's convert_hf_to_gguf.py on that.")


def write_gguf(model: TrainedModel, vocabulary: Vocabulary, path: Path, scheme: str) -> None:
    """Write the model and its vocabulary as one file, with matrices in `scheme` wherever that can hold them."""
    kinds = {name: _kind(model.shape(name), scheme) for name in model.names}
    try:
        _write(model, vocabulary, path, scheme, kinds)
    except TooLargeError as error:
        # The header lists every tensor's type, so the file has to start again.
        notice(f"{error} Such tensors are stored as fp32.")
        large = [name for name in model.names if any(piece.abs().max() > _FP16_MAX for piece in model.pieces(name))]
        _write(model, vocabulary, path, scheme, kinds | dict.fromkeys(large, Kind.F32))


class WrittenTensors:
    """The tensors of a finished file, under Transformers' names and in its order."""

    def __init__(self, model: TrainedModel, path: Path) -> None:
        self._config = model.source.config
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        self._tensors = {name: stored[key] for name, key in _keys(model).items()}

    def dtype(self, name: str) -> torch.dtype:
        return _FLOAT_TYPES.get(self._tensors[name].tensor_type, torch.float32)

    def pieces(self, name: str) -> Iterator[Tensor]:
        tensor = self._tensors[name]
        data = tensor.data
        if _is_interleaved(self._config, name):
            data = data.reshape(-1, _head_size(self._config) // 2, 2, *data.shape[1:]).swapaxes(1, 2)
            data = data.reshape(tensor.data.shape)
        for start, stop in row_ranges(len(data), data[0].size):
            yield torch.tensor(gguf.dequantize(data[start:stop], tensor.tensor_type))


def _write(model: TrainedModel, vocabulary: Vocabulary, path: Path, scheme: str, kinds: dict[str, Kind]) -> None:
    config = model.source.config
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config.model_type]])
    writer.add_name(Path(model.source.name).name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_KINDS[scheme].name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, config, model.vocab_size)
    add_tokenizer(writer, vocabulary, model.vocab_size)
    for name, key in _keys(model).items():
        shape = gguf.quant_shape_to_byte_shape(model.shape(name), kinds[name])
        writer.add_tensor_info(key, shape, np.dtype(np.uint8), math.prod(shape), kinds[name])
    factors = _llama3_factors(model)
    if factors is not None:
        writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in tracked(model):
            data = _encoded(model, name, kinds[name])
            if _is_interleaved(config, name):
                data = data.reshape(-1, 2, _head_size(config) // 2, data.shape[1]).swapaxes(1, 2).ravel()
            writer.write_tensor_data(data)
        if factors is not None:
            writer.write_tensor_data(factors)
    finally:
        writer.close()


def _keys(model: TrainedModel) -> dict[str, str]:
    """Return GGUF's name for each tensor."""
    config = model.source.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    keys = {name: names.get_name(name, (".weight", ".bias")) or "" for name in model.names}
    assert all(keys.values()), f"GGUF has no name for {min(keys, key=keys.__getitem__)}"
    return keys


def _is_interleaved(config: PreTrainedConfig, name: str) -> bool:
    """Return whether llama.cpp wants this tensor's rows in another order.

    llama.cpp's Llama rotates neighbouring pairs of a head's outputs, and Transformers its two halves.
    """
    return _ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name)


def _kind(shape: tuple[int, ...], scheme: str) -> Kind:
    """Return the type to store a tensor in: fp32 for a vector, and fp16 for rows that are not whole Q8_0 blocks."""
    if len(shape) == 1:
        return Kind.F32
    return Kind.F16 if scheme == "q8_0" and shape[1] % 32 else _KINDS[scheme]


def _encoded(model: TrainedModel, name: str, kind: Kind) -> np.ndarray:
    """Return the tensor in GGUF's type `kind`, as `[rows, bytes]`."""
    shape = model.shape(name)
    data, end = np.empty(math.prod(gguf.quant_shape_to_byte_shape(shape, kind)), np.uint8), 0
    # The base does not lie on Q8_0's levels, so there the nearest level favours neither it nor the update.
    for piece in rounded(model.pieces(name), _FLOAT_TYPES.get(kind, torch.float32), name):
        if kind != Kind.Q8_0:
            encoded = piece.contiguous().view(torch.uint8).numpy()
        elif piece.abs().max() > 127 * _FP16_MAX:
            raise TooLargeError(f"{name} holds {piece.abs().max():g}, which is too large for q8_0.")
        else:
            encoded = gguf.quantize(piece.numpy(), kind)
        data[end : end + encoded.size] = encoded.ravel()
        end += encoded.size
    return data.reshape(shape[0], -1)


def _head_size(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _add_sizes(writer: gguf.GGUFWriter, config: PreTrainedConfig, vocab_size: int) -> None:
    # llama.cpp gives Mistral full attention, which is the same only within its window.
    window = config.sliding_window if config.model_type == "mistral" else None
    writer.add_context_length(min(config.max_position_embeddings, window or 2**31))
    writer.add_vocab_size(vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(_head_size(config))
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(
            rope.get("original_max_position_embeddings") or config.max_position_embeddings
        )


def _llama3_factors(model: TrainedModel) -> np.ndarray | None:
    """Return what Llama 3.1 divides each plain RoPE frequency by."""
    config = model.source.config
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    size = _head_size(config)
    plain = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
    return np.asarray(plain / model.checkpoint.skeleton.model.rotary_emb.inv_freq, np.float32)
