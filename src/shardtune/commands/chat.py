"""`shardtune chat`: streamed replies from the base as it was trained on, with the adapter and the trained template."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase, TextStreamer

from shardtune.base.source import ModelSource
from shardtune.config.export_options import ChatOptions
from shardtune.console import notice, printable
from shardtune.data.chat.prompts import Prompts
from shardtune.data.chat.tokenizer import has_raw_template
from shardtune.data.rows.messages import BadRow, Message
from shardtune.errors import UserError
from shardtune.layers.frozen import Frozen
from shardtune.model.assembly import DTYPES, load_model
from shardtune.parallel.ranks import join_ranks
from shardtune.plan.choose import plan_run
from shardtune.plan.hardware import choose_precision
from shardtune.plan.report import Plan
from shardtune.runs.result import result_options, stop_token_ids
from shardtune.runs.run_tokenizer import run_tokenizer

# Tokens of conversation that the plan leaves room for.
_PLANNED_PROMPT = 2048


class _Terminal(TextStreamer):
    """Shows all of a reply but its stop token. Any other special token may be what was trained, such as a label."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self._stop_ids, self.reply = stop_ids, ""

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self._stop_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.reply += text
        print(printable(text), end="\n" if stream_end else "", flush=True)


def chat_with_run(run_dir: Path, options: ChatOptions) -> None:
    """Load the run's result, and reply to `--prompt` or to each line of standard input."""
    run = result_options(run_dir, options.model, options.trust_remote_code)
    source, ranks = ModelSource(run), join_ranks()
    if ranks.world_size > 1:
        raise UserError("chat runs in one process. Start it without a launcher.")
    length = min(_PLANNED_PROMPT + options.max_new_tokens, source.context_length or 2**31)
    precision = choose_precision(run, source.config, ranks.device)
    run = run.settled(precision=precision, max_length=length, compile=False)
    plan = plan_run(run, source, None, ranks, training=False)
    model = load_model(run, source, plan.placement, ranks).eval()
    _decode_if_it_fits(model, plan, DTYPES[run.precision])
    tokenizer = run_tokenizer(run_dir, run, source.revision)
    stop_ids = stop_token_ids(run_dir, tokenizer.eos_token_id)
    sampling = {"do_sample": True, "temperature": options.temperature, "top_k": 0} if options.temperature else {}
    settings = GenerationConfig(
        max_new_tokens=options.max_new_tokens, eos_token_id=stop_ids, pad_token_id=next(iter(stop_ids), 0), **sampling
    )
    prompts = Prompts(tokenizer, run.system_prompt if options.system_prompt is None else options.system_prompt)
    messages: list[Message] = []
    for turn in _typed_turns() if options.prompt is None else [options.prompt]:
        # A raw prompt was trained by itself, with no conversation before it.
        messages = [*([] if has_raw_template(tokenizer) else messages), {"role": "user", "content": turn}]
        try:
            prompt = tokenizer.encode(prompts.text(messages), add_special_tokens=False)
        except BadRow as error:
            raise UserError(f"{error}.") from None
        if not (length := len(prompt)):
            raise UserError("the prompt is empty. Give --prompt some text.")
        settings.max_new_tokens = min(options.max_new_tokens, (source.context_length or 2**31) - length)
        if settings.max_new_tokens < 1:
            raise UserError(
                f"the conversation has {length:,} tokens, and the model's context is {source.context_length:,}."
            )
        ids, terminal = torch.tensor([prompt], device=ranks.device), _Terminal(tokenizer, stop_ids)
        model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=settings, streamer=terminal)
        messages.append({"role": "assistant", "content": terminal.reply})


def _decode_if_it_fits(model: torch.nn.Module, plan: Plan, dtype: torch.dtype) -> None:
    """Keep the base decoded if memory has room. Otherwise each token decodes it again, which is far slower."""
    machine, placement = plan.estimator.machine, plan.placement
    limits = [(machine.device_limit, plan.memory.rank), (None if machine.gpu else machine.host_limit, plan.memory.host)]
    needed = plan.estimator.inventory.parameters * dtype.itemsize
    is_resident = not placement.offload_layers and not placement.offload_vocabulary
    if is_resident and all(limit is None or sum(used) + needed <= limit for limit, used in limits):
        for module in model.modules():
            if isinstance(module, Frozen):
                module.keep_decoded(dtype)


def _typed_turns() -> Iterator[str]:
    """Yield each line of standard input that is not blank."""
    if sys.stdin.isatty():
        notice("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
