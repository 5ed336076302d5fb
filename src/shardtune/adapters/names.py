"""The names of trained parameters: ours, which checkpoints store, and the keys that PEFT's files have for them."""

import re

LORA_A, LORA_B, MAGNITUDE = "lora_A", "lora_B", "lora_magnitude_vector"
EMBEDDING_A, EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"
# The rows of single tokens that are trained in a frozen embedding or head.
TOKEN_ROWS = "token_rows"

# What PEFT puts before each key.
PREFIX = "base_model.model."
_PEFT_NAMES = {
    LORA_A: "lora_A.weight",
    LORA_B: "lora_B.weight",
    MAGNITUDE: "lora_magnitude_vector",
    EMBEDDING_A: "lora_embedding_A",
    EMBEDDING_B: "lora_embedding_B",
    TOKEN_ROWS: "token_adapter.trainable_tokens_delta",
}
# What PEFT's wrappers add to the name of a module's own weight or bias.
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module|modules_to_save)(?=\.)")
_AFTER_THE_MODULE = re.compile(r"(?=\.(?:lora_|token_adapter|base_layer|modules_to_save|weight$|bias$)|$)")


def logical_name(name: str) -> str:
    """Return the name of the whole tensor: `lm_head.slabs.3.weight` is part of `lm_head.weight`."""
    path, is_slab, _ = name.partition(".slabs.")
    return f"{path}.weight" if is_slab else name


def peft_key(name: str, target_parameters: list[str]) -> str:
    """Return the key in an adapter's file for one of our trained parameters."""
    path, _, attribute = logical_name(name).rpartition(".")
    if path in target_parameters:
        # PEFT wraps a module once for each of its adapted parameters, the first innermost.
        holder = path.rpartition(".")[0]
        siblings = [target for target in target_parameters if target.rpartition(".")[0] == holder]
        path = holder + ".base_layer" * (len(siblings) - 1 - siblings.index(path))
    return f"{PREFIX}{path}.{_PEFT_NAMES.get(attribute, attribute)}"


def split_key(key: str) -> tuple[str, str]:
    """Return the path of the model's module that one of PEFT's keys is for, and the rest of the key."""
    path, rest = _AFTER_THE_MODULE.split(key, maxsplit=1)
    return path.removeprefix(PREFIX), rest


def name_in_base(key: str) -> str:
    """Return the name of the base's tensor that one of PEFT's keys replaces."""
    return _WRAPPERS.sub("", key).removeprefix(PREFIX)


def adapted_module(key: str) -> str:
    """Return the path of the module that holds a LoRA tensor, with PEFT's wrappers if it is under any."""
    return key.partition(".lora_")[0].removeprefix(PREFIX)


def is_lora(name: str) -> bool:
    """Return whether a name of ours, or a key of PEFT's, is one of a LoRA adapter's tensors."""
    return ".lora_" in name


def is_lora_b(name: str) -> bool:
    return name.removesuffix(".weight").endswith((f".{LORA_B}", f".{EMBEDDING_B}"))


def is_token_rows(name: str) -> bool:
    return name.endswith((f".{TOKEN_ROWS}", f".{_PEFT_NAMES[TOKEN_ROWS]}"))
