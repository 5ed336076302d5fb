"""What a run trains, in the terms of PEFT's `adapter_config.json`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardtune.adapters.names import adapted_module, is_lora
from shardtune.base.families import family
from shardtune.base.matrices import Matrix, find_matrices
from shardtune.config.options import ModelOptions
from shardtune.errors import UserError

# An adapter's tensors and its config.
Adapter = tuple[dict[str, Tensor], dict[str, Any]]

# Settings of PEFT that change what an adapter computes, with the value at which they do not.
_UNSUPPORTED = {
    "peft_type": "LORA",
    "bias": "none",
    "lora_bias": False,
    "layer_replication": None,
    "alora_invocation_tokens": None,
    "use_qalora": False,
    "arrow_config": None,
    "use_bdlora": None,
    "kasa_config": None,
    "monteclora_config": None,
    "velora_config": None,
    "target_modules_to_tie": None,
}
# These initializations of PEFT subtract the adapter from the base, or freeze a part of it.
_BASE_CHANGING = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga", "mica")
# The names that users know for the parts of fused experts.
_EXPERT_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def has_suffix(path: str, suffixes: Iterable[str]) -> bool:
    return any(path == suffix or path.endswith(f".{suffix}") for suffix in suffixes)


@dataclass(frozen=True)
class Tuning:
    """Which parameters are trained, and the shape of their adapters. The default trains nothing."""

    full: bool = False
    r: int = 16
    lora_alpha: float = 32
    lora_dropout: float = 0.0
    use_rslora: bool = False
    use_dora: bool = False
    # Full paths of modules, and full names of the parameters that a module multiplies by itself.
    target_modules: list[str] = field(default_factory=list)
    target_parameters: list[str] = field(default_factory=list)
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    modules_to_save: list[str] = field(default_factory=list)
    ensure_weight_tying: bool = False
    # Tokens whose rows are trained, by the path of the embedding or head.
    trainable_token_indices: dict[str, list[int]] = field(default_factory=dict)
    # The rest is not PEFT's. Set when the vocabulary has other rows than the base's:
    vocab_size: int | None = None
    # The adapter whose copies of the frozen embedding and head replace the base's.
    vocabulary_from: str | None = None

    @classmethod
    def from_options(cls, options: ModelOptions, skeleton: PreTrainedModel) -> "Tuning":
        if options.tune == "full":
            return cls(full=True)
        saved = options.lora_modules_to_save
        modules = [path for path, _ in skeleton.named_modules()]
        for name in saved:
            if not any(has_suffix(path, [name]) for path in modules):
                raise UserError(f"lora_modules_to_save names {name!r}, and {options.model} has no such module.")
        candidates = adaptable(skeleton)
        chosen = set()
        for name in options.lora_target_modules:
            matches = {path for path, matrix in candidates.items() if _is_target(name, path, matrix)}
            if not matches:
                known = sorted({path.removesuffix(".weight").rpartition(".")[2] for path in candidates})
                raise UserError(f"lora_target_modules names {name!r}, but {options.model} has only {', '.join(known)}.")
            chosen |= matches
        targets = [path for path in candidates if path in chosen and not is_saved_whole(path, saved)]
        if not targets:
            raise UserError("lora_modules_to_save covers all of lora_target_modules, so nothing gets an adapter.")
        parameters = [path for path in targets if _is_parameter(path, candidates[path])]
        return cls(
            r=options.lora_r,
            lora_alpha=options.lora_alpha,
            lora_dropout=options.lora_dropout,
            use_rslora=options.use_rslora,
            use_dora=options.use_dora,
            target_modules=[path for path in targets if path not in parameters],
            target_parameters=parameters,
            modules_to_save=saved,
        )

    @classmethod
    def from_peft(cls, config: dict[str, Any], keys: Iterable[str], skeleton: PreTrainedModel) -> "Tuning":
        """Return the tuning of a PEFT adapter, or refuse what cannot be trained.

        The targets are read from the adapter's tensors, which settle what PEFT's patterns matched.
        """
        for name, harmless in _UNSUPPORTED.items():
            if config.get(name) and config[name] != harmless:
                raise UserError(f"the adapter has {name} = {config[name]!r}, which shardtune cannot train.")
        if (start := str(config.get("init_lora_weights"))).lower().startswith(_BASE_CHANGING):
            raise UserError(f"the adapter has init_lora_weights = {start!r}. Convert it to plain LoRA in PEFT.")
        adapted = {adapted_module(key) for key in keys if is_lora(key)}
        candidates = adaptable(skeleton)
        parameters = [
            path
            for path, matrix in candidates.items()
            if _is_parameter(path, matrix) and (holder := path.rpartition(".")[0]) in adapted
            if path.endswith(".weight")
            or has_suffix(path, config.get("target_parameters") or [])
            or f"{holder}.base_layer" in adapted
        ]
        tokens = config.get("trainable_token_indices") or {}
        embedding = module_path(skeleton, skeleton.get_input_embeddings())
        tokens = tokens if isinstance(tokens, dict) else {embedding: tokens}
        settings = {item.name: config[item.name] for item in fields(cls) if config.get(item.name)}
        return replace(
            cls(**settings),
            target_modules=[path for path in candidates if path in adapted],
            target_parameters=parameters,
            trainable_token_indices={
                path: ids for name, ids in tokens.items() for path in candidates if has_suffix(path, [name])
            },
        )

    def rank(self, path: str) -> int:
        return _from_pattern(self.rank_pattern, path, self.r)

    def scale(self, path: str) -> float:
        rank = self.rank(path)
        return _from_pattern(self.alpha_pattern, path, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def is_only_lora(self) -> bool:
        """Whether the model with its adapters switched off is the base."""
        changes_weights = self.full or self.modules_to_save or self.trainable_token_indices
        return not (changes_weights or self.vocab_size or self.vocabulary_from)

    def trains_whole(self, path: str) -> bool:
        return self.full or is_saved_whole(path, self.modules_to_save)


def is_saved_whole(path: str, modules_to_save: list[str]) -> bool:
    return any(f".{name}." in f".{path}." for name in modules_to_save)


def module_path(model: PreTrainedModel, wanted: object) -> str:
    return next(path for path, module in model.named_modules() if module is wanted)


def _from_pattern(patterns: dict[str, Any], path: str, default: Any) -> Any:
    return next((value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path)), default)


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether a linear layer's class computes nothing but the product."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"


def adaptable(skeleton: PreTrainedModel) -> dict[str, Matrix | None]:
    """Return what can take an adapter: plain modules by their path, and other matrices by their parameter's name."""
    found: dict[str, Matrix | None] = {module_path(skeleton, skeleton.get_input_embeddings()): None}
    matrices = find_matrices(skeleton)
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        if matrix := matrices.get(name):
            is_module = matrix.role == "head" or is_plain_linear(skeleton.get_submodule(path))
            if family(skeleton.config.model_type).without_adapters not in path.split("."):
                found[path if is_module else name] = matrix
        elif attribute == "weight" and parameter.ndim == 2 and has_suffix(path, ("gate", "router")):
            found[name] = Matrix(name, parameter.shape[0], parameter.shape[1], role="router")
    return found


def _is_parameter(path: str, matrix: Matrix | None) -> bool:
    return matrix is not None and matrix.name == path


def _is_target(name: str, path: str, matrix: Matrix | None) -> bool:
    if name == "all-linear":
        return matrix is not None and matrix.is_quantizable
    # What cannot be a module's name is a regular expression for its whole path, as a string is in PEFT.
    if not re.fullmatch(r"[\w.-]+", name):
        try:
            return bool(re.fullmatch(name, path.removesuffix(".weight")))
        except (re.error, OverflowError, RecursionError) as error:
            raise UserError(f"lora_target_modules has {name!r}, not a name or a regular expression: {error}.") from None
    aliases = _EXPERT_NAMES.get(path.rpartition(".")[2], ()) if matrix and matrix.experts else ()
    return has_suffix(path, [name, f"{name}.weight"]) or name in aliases
