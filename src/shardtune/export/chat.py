"""`shardtune chat`: streamed replies from the base as it was trained on, with the adapter and the trained template."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig, TextStreamer

from shardtune.config.export_options import ChatOptions
from shardtune.console import notice, printable
from shardtune.errors import UserError
from shardtune.export.result import result_options, stop_token_ids
from shardtune.model.frozen import Frozen
from shardtune.model.prepare import DTYPES, load_model
from shardtune.model.source import ModelSource
from shardtune.parallel.ranks import join_ranks
from shardtune.plan.choose import plan_run
from shardtune.plan.hardware import choose_precision
from shardtune.plan.report import Plan

# Tokens of conversation that the plan leaves room for.
_PLANNED_PROMPT = 2048


class _Terminal(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def chat_with_run(run_dir: Path, options: ChatOptions) -> None:
    run = result_options(run_dir, options.model, options.trust_remote_code)
    source, ranks = ModelSource(run), join_ranks()
    if ranks.world_size > 1:
        raise UserError("chat runs in one process. Start it without a launcher.")
    length = min(_PLANNED_PROMPT + options.max_new_tokens, source.context_length or 2**31)
    precision = choose_precision(run, source.config, ranks.device)
    run = run.model_copy(update={"precision": precision, "max_length": length, "compile": False})
    plan = plan_run(run, source, None, ranks, training=False)
    model = load_model(run, source, plan.placement, ranks).eval()
    _decode_if_it_fits(model, plan, DTYPES[run.precision])
    tokenizer = model.shardtune.tokenizer
    stop_ids = stop_token_ids(run_dir, tokenizer.eos_token_id)
    sampling = {"do_sample": True, "temperature": options.temperature, "top_k": 0} if options.temperature else {}
    settings = GenerationConfig(
        max_new_tokens=options.max_new_tokens, eos_token_id=stop_ids, pad_token_id=next(iter(stop_ids), 0), **sampling
    )
    system_prompt = run.system_prompt if options.system_prompt is None else options.system_prompt
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    for turn in _typed_turns() if options.prompt is None else [options.prompt]:
        messages.append({"role": "user", "content": turn})
        try:
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        except TemplateError as error:
            raise UserError(f"the run's chat template refuses this conversation: {error}") from None
        length = prompt["input_ids"].shape[1]
        settings.max_new_tokens = min(options.max_new_tokens, (source.context_length or 2**31) - length)
        if settings.max_new_tokens < 1:
            raise UserError(
                f"the conversation has {length:,} tokens, and the model's context is {source.context_length:,}."
            )
        ids = prompt["input_ids"].to(ranks.device)
        streamer = _Terminal(tokenizer, skip_prompt=True, skip_special_tokens=True)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=settings, streamer=streamer)
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(output[0, length:], skip_special_tokens=True)}
        )


def _decode_if_it_fits(model: torch.nn.Module, plan: Plan, dtype: torch.dtype) -> None:
    """Otherwise each token of a reply decodes every weight again, which takes far longer than using it."""
    machine, placement = plan.estimator.machine, plan.placement
    limits = [(machine.device_limit, plan.memory.rank), (None if machine.gpu else machine.host_limit, plan.memory.host)]
    needed = plan.estimator.inventory.parameters * dtype.itemsize
    is_resident = not placement.offload_layers and not placement.offload_vocabulary
    if is_resident and all(limit is None or sum(used) + needed <= limit for limit, used in limits):
        for module in model.modules():
            if isinstance(module, Frozen):
                module.keep_decoded(dtype)


def _typed_turns() -> Iterator[str]:
    if sys.stdin.isatty():
        notice("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
