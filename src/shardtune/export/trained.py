"""Saving a live model: a PEFT adapter, or with full tuning a Transformers folder."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from shardtune.adapters.peft_files import (
    CONFIG_FILE,
    PRIVATE_SETTINGS,
    WEIGHTS_FILE,
    join_slabs,
    peft_config,
    peft_tensors,
    vocabulary_paths,
)
from shardtune.adapters.qwen1_names import adapter_to_original
from shardtune.errors import UserError
from shardtune.export.destination import scratch_folder
from shardtune.export.tokenizer_files import VOCABULARY_FILES, save_tokenizer
from shardtune.export.writer import save_full_model, write_generation_config
from shardtune.files import publish
from shardtune.model.assembly import Prepared
from shardtune.parallel.mesh import gathered
from shardtune.parallel.shard import reshard

_ADAPTER_FILES = (CONFIG_FILE, WEIGHTS_FILE, "adapter_model.bin")
_MODEL_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*")
# What an earlier save may have left, and a later one need not write.
_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*"),
)


def save_trained(model: PreTrainedModel, folder: str | Path) -> None:
    """Save a model that `load_model` returned, in place of any earlier save. Every rank must call this."""
    prepared = getattr(model, "shardtune", None)
    if not isinstance(prepared, Prepared):
        raise UserError("this model did not come from shardtune.load().")
    folder = Path(folder).expanduser().absolute()
    with _failing_together(prepared):
        if prepared.ranks.is_first:
            _require_replaceable(prepared, folder)
    tensors = _saved_tensors(prepared)
    with _failing_together(prepared, tensors):
        if prepared.ranks.is_first:
            with scratch_folder(folder, "save") as draft:
                _write(prepared, tensors, draft, ())
                publish(draft, folder, make_room=partial(_remove_earlier_save, is_full=prepared.tuning.full))


def route_save_pretrained(model: PreTrainedModel, save: Callable[[PreTrainedModel, str | Path], None]) -> None:
    """Make `model.save_pretrained` call `save`. Transformers' own would write this rank's shards, under our names."""

    def save_pretrained(save_directory: str | Path, safe_serialization: bool = True, **others: Any) -> None:
        refused = list(others) if safe_serialization else [*others, "safe_serialization"]
        if refused:
            raise UserError(f"save_pretrained takes no {refused[0]} here. Call shardtune.save(model, folder).")
        save(model, save_directory)

    model.save_pretrained = save_pretrained


def save_prepared(prepared: Prepared, folder: Path, stop_token_ids: Sequence[int] = ()) -> None:
    """Write a run's adapter or model, and its tokenizer, into a new or empty folder. Collective."""
    tensors = _saved_tensors(prepared)
    if prepared.ranks.is_first:
        folder.mkdir(parents=True, exist_ok=True)
        _write(prepared, tensors, folder, stop_token_ids)
    # The other ranks only take part in the gathers.
    deque(tensors, maxlen=0)
    prepared.ranks.gather(None)


@contextmanager
def _failing_together(prepared: Prepared, gathers: Iterable[object] = ()) -> Iterator[None]:
    """Finish the gathers that the other ranks are waiting in, then raise any rank's error on all of them."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = error
    deque(gathers, maxlen=0)
    if failures := [error for error in prepared.ranks.gather(failure) if error]:
        raise failures[0]


def _require_replaceable(prepared: Prepared, folder: Path) -> None:
    """Raise `UserError` unless `folder` is new, or holds no model but an earlier save of the same kind."""
    if not folder.exists():
        return
    other_kind = _ADAPTER_FILES if prepared.tuning.full else _MODEL_FILES
    if not folder.is_dir():
        reason = "is a file"
    elif folder.samefile(prepared.source.files.folder):
        reason = "holds the base of this model"
    elif (folder / "run.yaml").exists():
        reason = "belongs to a run, whose run.yaml would no longer describe it"
    elif found := _matching(folder, other_kind):
        reason = f"holds {found[0].name}, which would be loaded with or in place of this model"
    else:
        return
    raise UserError(f"save: {folder} {reason}. Choose another folder.")


def _remove_earlier_save(folder: Path, is_full: bool) -> None:
    """Remove a save's files. Its config goes first, as the new one comes last, so no mixture of the two ever loads."""
    own = ("config.json", *_MODEL_FILES) if is_full else (CONFIG_FILE, *_ADAPTER_FILES)
    for path in _matching(folder, (*own, *_TOKENIZER_FILES)):
        path.unlink(missing_ok=True)


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _saved_tensors(prepared: Prepared) -> Iterator[tuple[str, Tensor]]:
    """Yield the whole tensors to save, by name.

    Each is gathered when it is asked for, so every rank must ask for all.
    """
    reshard(prepared.root)
    return chain(_trained_tensors(prepared), () if prepared.tuning.full else _frozen_tensors(prepared))


def _write(prepared: Prepared, tensors: Iterator[tuple[str, Tensor]], folder: Path, stop_ids: Sequence[int]) -> None:
    if prepared.tuning.full:
        save_full_model(prepared.source, join_slabs(tensors), folder, prepared.tuning.vocab_size, stop_ids)
    else:
        _write_adapter(prepared, tensors, folder)
        write_generation_config(prepared.source, folder, stop_ids)
    save_tokenizer(prepared.tokenizer, folder, prepared.source)


def write_adapter_config(config: dict[str, Any], folder: Path) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _trained_tensors(prepared: Prepared) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in prepared.model.named_parameters():
        if parameter.requires_grad:
            yield name, gathered(parameter, prepared.ranks.device)


def _frozen_tensors(prepared: Prepared) -> Iterator[tuple[str, Tensor]]:
    """Yield what PEFT needs in an adapter although it is not trained, under PEFT's names."""
    model, tuning, device = prepared.model, prepared.tuning, prepared.ranks.device
    stored = prepared.source.open().skeleton.state_dict()
    for name, buffer in model.named_buffers():
        if name in stored and tuning.trains_whole(name):
            yield name, buffer.cpu()
    embedding = model.get_input_embeddings()
    for path in vocabulary_paths(model):
        module = model.get_submodule(path)
        if module.slabs[0].base is None:
            # Slabs that are tied have been given once, under the embedding's name.
            is_needed = module is not embedding and module.slabs is embedding.slabs
        else:
            is_needed = tuning.vocabulary_from is not None
        if is_needed:
            # PEFT's wrappers around the module are part of its name.
            if module.token_rows is not None:
                holder = f"{path}.token_adapter.base_layer"
            elif path in tuning.target_modules:
                holder = f"{path}.base_layer"
            else:
                holder = path
            for index, slab in enumerate(module.slabs):
                yield f"{holder}.slabs.{index}.weight", gathered(next(slab.parameters()), device)
            if getattr(module, "bias", None) is not None:
                yield f"{holder}.bias", gathered(module.bias, device)


def _write_adapter(prepared: Prepared, trained: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    tensors = peft_tensors(trained, prepared.tuning.target_parameters)
    source = prepared.source
    config = peft_config(prepared.tuning, source)
    if source.is_qwen1:
        tensors, config = adapter_to_original(tensors, config, source.open().tensor)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / WEIGHTS_FILE, {"format": "pt"})
    write_adapter_config({name: value for name, value in config.items() if name not in PRIVATE_SETTINGS}, folder)
