"""The base model as its config describes it. No weight is read until `open`, but `preview` reads the headers."""

import functools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from shardtune.base import qwen1
from shardtune.base.equivalents import as_known_model, of_like_size
from shardtune.base.hub import ModelFiles
from shardtune.base.hub_headers import HeadersUnavailableError, hub_tensors
from shardtune.base.keys import StoredNames
from shardtune.base.matrices import Matrix
from shardtune.base.pretrained import Checkpoint, UntiedHeadError
from shardtune.base.skeleton import auto_class, build_remote_skeleton, build_skeleton
from shardtune.base.weight_files import open_tensors
from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.errors import UserError
from shardtune.locks import watching_hub_locks
from shardtune.quant.importers import Importer, choose_importer
from shardtune.quant.importers.bitsandbytes import BitsAndBytes
from shardtune.quant.importers.module_names import ModuleList
from shardtune.quant.lazy import LazyTensor, Stored
from shardtune.quant.quantize import quantized_format
from shardtune.quant.weight import WeightFormat

# Small files that a saved model takes over from its base.
SIDE_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_NEEDS_CODE = "it needs the Python code in its repository. Read that code, then pass --trust_remote_code"


class ModelSource:
    def __init__(self, options: Options) -> None:
        if not options.model:
            raise UserError("No model was given. Name a hub model or a local folder with --model.")
        self.name = options.model
        self._options = options
        self._plans_by_config = False
        self._checkpoint: Checkpoint | None = None
        with self._naming_the_model():
            self.files = ModelFiles(options.model, options.revision)
            self.revision = self.files.revision
            stored_config = as_known_model(self.files.read_json("config.json") or {}, options.trust_remote_code)
            self.importer = self._choose_importer(stored_config)
            self.is_qwen1 = stored_config.get("model_type") == "qwen"
            self.config = self._build_config(stored_config)
        text_config = self.config.get_text_config()
        stated_dtype = self.config.dtype or text_config.dtype
        self.dtype: torch.dtype = stated_dtype or torch.float32
        # Nobody quantizes a model and leaves the rest of it in fp32.
        self._stored_dtype: torch.dtype = stated_dtype or (torch.bfloat16 if self.importer else torch.float32)
        lengths = (getattr(text_config, key, None) for key in ("max_position_embeddings", "max_seq_len", "seq_length"))
        self.context_length: int | None = next((length for length in lengths if length and length > 0), None)
        self._check_options()
        if options.trust_remote_code and not self.has_remote_code:
            _explain_own_code(self.name, stored_config["model_type"])

    @property
    def is_quantized(self) -> bool:
        """Whether the checkpoint is stored quantized."""
        return self.importer is not None

    @property
    def _has_plain_experts(self) -> bool:
        """bitsandbytes quantizes only linear layers, which experts no longer are since Transformers 5."""
        major = str(self.plain_config.get("transformers_version")).partition(".")[0]
        return isinstance(self.importer, BitsAndBytes) and major.isdigit() and int(major) >= 5

    def skeleton(self, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """Return a fresh model on the meta device. Its non-persistent buffers are real, and computed for `dtype`."""
        if self._ties_head:
            # Only the files tell whether the head really is tied. What else is wrong with them is told later.
            with suppress(UserError):
                self.preview()
        return self._build_skeleton(dtype)

    @property
    def _ties_head(self) -> bool:
        return any(getattr(part, "tie_word_embeddings", False) for part in (self.config, self.config.get_text_config()))

    def _build_skeleton(self, dtype: torch.dtype | None = None) -> PreTrainedModel:
        with self._naming_the_model():
            try:
                if self.has_remote_code:
                    return build_remote_skeleton(self.config, dtype or self.dtype, self.revision)
                return build_skeleton(self.config, dtype or self.dtype)
            except (
                ValueError,
                TypeError,
                KeyError,
                ImportError,
                AssertionError,
                ArithmeticError,
                RuntimeError,
            ) as error:
                raise UserError(f"Transformers cannot build it from config.json ({error})") from error

    def planned_format(self, matrix: Matrix) -> WeightFormat:
        """Return how `matrix` will be held: by the weight files' headers if they are at hand, else by the config."""
        checkpoint = None if self._plans_by_config else self.preview()
        return checkpoint.format(matrix) if checkpoint else self.expected_format(matrix)

    def expected_format(self, matrix: Matrix) -> WeightFormat:
        """Return how `matrix` will be held, as far as the config tells."""
        plain, kind = WeightFormat(matrix.columns, self._stored_dtype), self._options.quantization
        if self.importer:
            return self._imported_format(self.importer, matrix) or plain
        if kind == "none" or not matrix.is_quantizable:
            return plain
        return quantized_format(kind, matrix.columns, self.dtype)

    def _imported_format(self, importer: Importer, matrix: Matrix) -> WeightFormat | None:
        stored_names, never_quantized = self._naming
        if never_quantized.has([matrix.name]) or (matrix.experts and self._has_plain_experts):
            return None
        names = stored_names(matrix.name, bool(matrix.experts))
        if matrix.is_quantizable or (matrix.name == "lm_head.weight" and importer.names_head(names)):
            return importer.expected_format(names, matrix.columns, self._stored_dtype)
        return None

    @functools.cached_property
    def _naming(self) -> tuple[StoredNames, ModuleList]:
        """The checkpoint's names for the matrices, and the modules that the family itself keeps from quantizers."""
        skeleton = self._build_skeleton()
        return StoredNames(skeleton), ModuleList(skeleton._keep_in_fp32_modules)

    def download(self) -> Path:
        with watching_hub_locks(self._options.stall_timeout), self._naming_the_model():
            self.weight_files()
            for filename in SIDE_FILES:
                self.files.find(filename)
        if self.has_remote_code:
            self.skeleton()
        return self.files.folder

    def open(self) -> Checkpoint:
        """Return the checkpoint, downloaded if need be."""
        if self._checkpoint is None:
            with self._naming_the_model():
                tensors = {key: tensor for path in self.weight_files() for key, tensor in open_tensors(path).items()}
            self._checkpoint = self._match(tensors)
            self._mention_unused(self._checkpoint)
        return self._checkpoint

    def preview(self) -> Checkpoint | None:
        """Return the checkpoint for its names, shapes and formats, if they can be had without a download.

        It is checked as `open` checks it, so what cannot be loaded is refused here.
        """
        return None if self._is_only_planned else self._checkpoint or self._preview

    def agree_on_preview(self, gather: Callable[[Any], list[Any]]) -> None:
        """Make all ranks plan alike, though the hub may have given the headers to only some of them. Collective."""
        previews, ties = zip(*gather((self.preview() is not None, self._ties_head)), strict=True)
        self._plans_by_config = not all(previews)
        if self._ties_head and not all(ties):
            self._untie_head()

    @functools.cached_property
    def _preview(self) -> Checkpoint | None:
        with suppress(HeadersUnavailableError):
            with self._naming_the_model():
                is_present = self.files.present_weights(self._other_weight_names())
                tensors = hub_tensors(self.name, self.files) if self.revision and not is_present else {}
            if is_present or tensors:
                return self.open() if is_present else self._match(tensors)
        return None

    def _match(self, tensors: dict[str, LazyTensor]) -> Checkpoint:
        """Return the checkpoint that `tensors` make. Like Transformers, untie a head that has values of its own."""
        skeleton = self._build_skeleton()
        with self._naming_the_model():
            stored: dict[str, Stored] = self.importer.gather(tensors) if self.importer else dict(tensors)
            if self.is_qwen1:
                stored = qwen1.qwen2_tensors(stored)
            try:
                return Checkpoint(skeleton, stored, "none" if self.importer else self._options.quantization)
            except UntiedHeadError:
                if not self._ties_head:
                    raise
        self._untie_head()
        return self._match(tensors)

    def _untie_head(self) -> None:
        self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = False
        for part in (self.plain_config, self.plain_config.get("text_config") or {}):
            part["tie_word_embeddings"] = False

    def module_names(self, names: list[str]) -> list[str]:
        """Return the skeleton's names for modules that the user names as in the checkpoint."""
        return qwen1.qwen2_modules(names) if self.is_qwen1 else names

    def _mention_unused(self, checkpoint: Checkpoint) -> None:
        expected = checkpoint.skeleton._keys_to_ignore_on_load_unexpected or ()
        unused = [key for key in checkpoint.unused if not any(re.search(pattern, key) for pattern in expected)]
        if unused and self.config.get_text_config() is self.config:
            notice(
                f"{self.name} holds {len(unused)} tensors that its config.json has no place for, such as {unused[0]}."
            )

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise type(error)(f"model {self.name}: {error}.") from error.__cause__

    def _choose_importer(self, stored_config: dict[str, Any]) -> Importer | None:
        holders = (stored_config, stored_config.get("text_config") or {})
        settings = (holder.get(key) for holder in holders for key in ("quantization_config", "compression_config"))
        config: Any = next(filter(None, settings), {})
        if not isinstance(config, dict):
            raise UserError("quantization_config in config.json is not a JSON object")
        method = config.get("quant_method")
        if method in (None, "gptq") and (separate := self.files.read_json("quantize_config.json")):
            config = {"quant_method": "gptq"} | separate | config
        elif method in (None, "modelopt") and (separate := self.files.read_json("hf_quant_config.json")):
            nested = separate.get("quantization")
            config = (nested if isinstance(nested, dict) else separate) | config
            # Without an algorithm, only the key-value cache is quantized.
            config = config if config.get("quant_algo") else {}
        if config and "expert_dtype" in stored_config:
            config = {"expert_dtype": stored_config["expert_dtype"]} | config
        try:
            return choose_importer(config) if config else None
        except (TypeError, AttributeError, KeyError, re.error) as error:
            raise UserError(f"its quantization settings are not valid ({type(error).__name__}: {error})") from None

    def _build_config(self, stored_config: dict[str, Any]) -> PreTrainedConfig:
        like_size = None if self._options.trust_remote_code else of_like_size(stored_config)
        self._is_only_planned = like_size is not None
        if like_size:
            stored_config = like_size
            _explain_estimate(self.name, like_size["model_type"])
        model_type = stored_config.get("model_type")
        self.has_remote_code = not self.is_qwen1 and str(model_type) not in CONFIG_MAPPING
        if self.has_remote_code and "AutoModelForCausalLM" not in (stored_config.get("auto_map") or {}):
            raise UserError(f"this Transformers does not know the model_type {model_type!r}. A newer one may")
        if self.has_remote_code and not self._options.trust_remote_code:
            raise UserError(_NEEDS_CODE)
        try:
            # What a saved 16-bit copy of this model has in its config.json.
            self.plain_config = _without_quantization(
                qwen1.qwen2_config(stored_config) if self.is_qwen1 else stored_config
            )
            if self.has_remote_code:
                config = AutoConfig.from_pretrained(self.name, revision=self.revision, trust_remote_code=True)
                vars(config).pop("quantization_config", None)
                return config
            self.plain_config.pop("auto_map", None)
            with tempfile.TemporaryDirectory() as folder:
                (Path(folder) / "config.json").write_text(json.dumps(self.plain_config))
                config = AutoConfig.from_pretrained(folder)
        except UserError:
            raise
        except Exception as error:  # Each family validates its config with errors of its own.
            raise UserError(f"config.json is not valid ({type(error).__name__}: {error})") from None
        config.name_or_path = self.name
        auto_class(config)
        return config

    def _check_options(self) -> None:
        kind = self._options.quantization
        if self.importer and kind not in ("none", self.importer.name):
            raise UserError(
                f"--quantization {kind} contradicts {self.name}, which is already quantized as {self.importer.name}. "
                "Leave the option out to use it as stored, or name the model's 16-bit checkpoint."
            )
        if self._options.tune == "full" and (self.importer or kind != "none"):
            cause = (
                f"{self.name} is quantized as {self.importer.name}" if self.importer else f"--quantization is {kind}"
            )
            raise UserError(f"--tune full needs floating-point weights, and {cause}. Use --tune lora or a 16-bit base.")

    def weight_files(self) -> list[Path]:
        if self._is_only_planned:
            raise UserError(_NEEDS_CODE)
        return self.files.weights(self._other_weight_names())

    def _other_weight_names(self) -> tuple[str, ...]:
        """Return what AutoGPTQ may have called the weight file."""
        if not self.importer or self.importer.name != "GPTQ":
            return ()
        settings = self.importer.config
        stem = settings.get("model_file_base_name") or f"gptq_model-{settings['bits']}bit-{settings.get('group_size')}g"
        return f"{Path(stem).name}.safetensors", f"{Path(stem).name}.bin"


@functools.cache
def _explain_own_code(name: str, model_type: str) -> None:
    """Say that the repository's layers are not used. Cached, since a command describes its model several times."""
    notice(
        f"trust_remote_code has no effect on the layers of {name}: its model_type {model_type} is built into "
        "Transformers, whose code is run instead of any in the repository. It still applies to the tokenizer."
    )


@functools.cache
def _explain_estimate(name: str, model_type: str) -> None:
    notice(
        f"Transformers has no code for {name}, so it is planned as a {model_type} model of nearly the same size. "
        "To run it, read the code in its repository and pass --trust_remote_code."
    )


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config", "expert_dtype")
    }
