"""`shardtune export`: a run's result as one model."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from shardtune.adapters.base_check import check_base
from shardtune.adapters.choice import choose_tuning
from shardtune.adapters.new_tokens import with_new_tokens
from shardtune.adapters.peft_files import whole_tensors
from shardtune.adapters.tuning import Tuning
from shardtune.base.source import ModelSource
from shardtune.config.export_options import ExportOptions
from shardtune.config.options import Options
from shardtune.console import notice
from shardtune.data.chat.prompts import Prompts
from shardtune.errors import UserError
from shardtune.export.check import prepare_check
from shardtune.export.compressed import CompressedWriter
from shardtune.export.destination import drafting, require_free, scratch_folder
from shardtune.export.merge import FullCheckpoint, TrainedModel
from shardtune.export.ollama.modelfile import FOLDER_WARNING, modelfile
from shardtune.export.rounding import TooLargeError
from shardtune.export.served_template import with_served_template
from shardtune.export.status import tracked
from shardtune.export.tokenizer_files import save_tokenizer
from shardtune.export.writer import ModelWriter
from shardtune.launch.start import launch
from shardtune.model.assembly import DTYPES
from shardtune.runs.result import result_options, stop_token_ids
from shardtune.runs.run_tokenizer import run_tokenizer
from shardtune.training.run import run_evaluation

_SCHEMES = {
    "merged": ("fp32", "bf16", "fp16"),
    "compressed-tensors": ("int4", "int8", "fp8"),
    "gguf": ("fp16", "bf16", "q8_0"),
}
_GGUF_FILE = "model.gguf"


def export_run(run_dir: Path, options: ExportOptions) -> None:
    """Write the run's result to `options.to` as one model, and compare its loss with the run's if asked."""
    target = Path(options.to).expanduser().absolute()
    is_folder = target.suffix.lower() != ".gguf"
    if not is_folder and options.format != "gguf":
        raise UserError(f"--to {options.to} is a GGUF file, and --format is {options.format}. Add --format gguf.")
    require_free(target, is_folder)
    # Beside `--base original`, `--model` names the source, and the run's own base is where it was.
    run = result_options(run_dir, options.model if options.base == "trained" else None, options.trust_remote_code)
    source = _base(run, options)
    scheme = _scheme(options, source)
    if options.format == "gguf":
        from shardtune.export.gguf.tensors import check_architecture

        check_architecture(source.config)
    check = prepare_check(run, source, options)
    if run.adapter and source.name == run.model:
        check_base(run.adapter, source)
    tokenizer = run_tokenizer(run_dir, run, source.revision)
    stop_ids = stop_token_ids(run_dir, tokenizer.eos_token_id)
    model = _trained_model(run, source, tokenizer)
    prompts = Prompts(tokenizer, run.system_prompt)
    served = with_served_template(prompts)
    save = functools.partial(_save_folder, model, served, stop_ids)
    with drafting(target, is_folder) as draft:
        if options.format == "gguf":
            _save_gguf(model, prompts, served, stop_ids, run, scheme, draft, None if is_folder else target)
        elif options.format == "compressed-tensors":
            save(CompressedWriter(source, draft, scheme), source.dtype, model.pieces)
        else:
            try:
                save(ModelWriter(source, draft), DTYPES[scheme], model.pieces)
            except TooLargeError as error:
                raise UserError(f"{error} Use --scheme fp32.") from None
            if tokenizer.vocab_size:
                (draft / "Modelfile").write_text(FOLDER_WARNING + modelfile(".", prompts, stop_ids).text, "utf-8")
    notice(f"Wrote {target} ({options.format}, {scheme}).")
    if not check:
        return
    is_lossy = scheme not in DTYPES or options.base == "original"
    with scratch_folder(target) as scratch:
        if options.format == "gguf":
            from shardtune.export.gguf.tensors import WrittenTensors

            # What the file decodes to is evaluated as an ordinary model.
            written = WrittenTensors(model, target / _GGUF_FILE if is_folder else target)
            dtypes = {name: written.dtype(name) for name in model.names}
            save(ModelWriter(source, scratch), source.dtype, written.pieces, dtypes)
        exported = scratch if options.format == "gguf" else target
        check.score(exported, scratch, is_lossy, functools.partial(launch, run_evaluation))


def _base(run: Options, options: ExportOptions) -> ModelSource:
    """Return the base to merge into: the one that was trained on, or its 16-bit original."""
    if options.base == "trained":
        return ModelSource(run)
    if run.tune == "full" or not run.adapter:
        raise UserError("--base original would have no effect: full tuning leaves nothing to merge. Remove it.")
    other = {"model": options.model, "revision": None} if options.model not in (None, run.model) else {}
    source = ModelSource(run.model_copy(update={"quantization": "none", **other}))
    if source.is_quantized:
        raise UserError(
            f"--base original needs 16-bit weights, and {source.name} is quantized. Name its source with --model."
        )
    return source


def _scheme(options: ExportOptions, source: ModelSource) -> str:
    """Return the type to store weights in. A merged model defaults to its base's, and others to their first scheme."""
    schemes = _SCHEMES[options.format]
    if options.scheme not in (None, *schemes):
        raise UserError(f"--format {options.format} has no scheme {options.scheme}. Choose from {', '.join(schemes)}.")
    as_the_base = [name for name in schemes if options.format == "merged" and DTYPES[name] == source.dtype]
    return options.scheme or (*as_the_base, *schemes)[0]


def _trained_model(run: Options, source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> TrainedModel:
    if not run.adapter:
        return TrainedModel(source, Tuning(), {}, {})
    is_full = run.tune == "full"
    tuning, adapter = (Tuning(full=True), {}) if is_full else choose_tuning(run, source)
    added = tokenizer.convert_tokens_to_ids(run.added_tokens)
    vocab_size = with_new_tokens(tuning, source.open().skeleton, tokenizer, added, []).vocab_size
    whole = FullCheckpoint(run.adapter) if is_full else whole_tensors(adapter)
    return TrainedModel(source, replace(tuning, vocab_size=vocab_size), adapter, whole)


def _save_folder(
    model: TrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: list[int],
    writer: ModelWriter,
    dtype: torch.dtype,
    pieces: Callable[[str], Iterable[Tensor]],
    exceptions: dict[str, torch.dtype] | None = None,
) -> None:
    """Write the model, with each tensor's values from `pieces`, in `dtype` unless it is among `exceptions`."""
    for name in tracked(model):
        shape, stored = model.shape(name), model.checkpoint.dtype(name)
        # Integer buffers, and the vectors that a 16-bit model keeps in fp32, stay as they are.
        is_kept = not stored.is_floating_point or (len(shape) < 2 and stored.itemsize > model.source.dtype.itemsize)
        writer.add(name, shape, stored if is_kept else (exceptions or {}).get(name, dtype), pieces(name))
    writer.close(dtype, stop_ids, **model.config_changes)
    save_tokenizer(tokenizer, writer.folder, model.source)


def _save_gguf(
    model: TrainedModel,
    prompts: Prompts,
    served: PreTrainedTokenizerBase,
    stop_ids: list[int],
    run: Options,
    scheme: str,
    draft: Path,
    file: Path | None,
) -> None:
    """Write a GGUF file and its Modelfile to `draft`. `file` is the target, if that is a file and not a folder."""
    from shardtune.export.gguf.tensors import write_gguf
    from shardtune.export.gguf.tokens import Vocabulary

    name, recipe_name = file.name if file else _GGUF_FILE, "Modelfile"
    if file and file.with_name(recipe_name).exists():
        recipe_name = f"{file.stem}.Modelfile"
        require_free(file.with_name(recipe_name), may_be_empty_folder=False)
    trained_ids = {*model.trained_token_ids, *served.convert_tokens_to_ids(run.added_tokens)}
    write_gguf(model, Vocabulary(prompts, served.chat_template, stop_ids, trained_ids), draft / name, scheme)
    recipe = modelfile(f"./{name}", prompts, stop_ids)
    (draft / recipe_name).write_text(recipe.text, "utf-8")
    if recipe.limits:
        notice(
            f"A Modelfile cannot give Ollama the trained prompt for: {'; '.join(recipe.limits)}. Use llama.cpp there."
        )
