"""The model card: what was trained, on what and how. It may be published, so it holds no local path."""

import re
from pathlib import Path
from typing import Any

import yaml

from shardtune.config.options import Options
from shardtune.console import printable
from shardtune.runs.history import Record
from shardtune.runs.identity import DEFINING, LOCATIONS
from shardtune.version import VERSION

ALWAYS_SHOWN = {"tune", "objective", "quantization", "lr_scheduler_type", "seed"}
ADAPTER_SHOWN = {"lora_r", "lora_alpha", "lora_dropout", "lora_target_modules"}
_BITSANDBYTES = {
    "nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4"',
    "fp4": 'load_in_4bit=True, bnb_4bit_quant_type="fp4"',
    "int8": "load_in_8bit=True",
}
PLACES = {name for names in LOCATIONS.values() for name in names} | {"reference"}


def model_card(options: Options, records: list[Record], saved_step: int, trainable: int) -> str:
    """Return the Markdown of the card for the weights of `saved_step`, which has `trainable` trained parameters."""
    is_lora = options.tune == "lora"
    header = {"library_name": "peft" if is_lora else "transformers", "pipeline_tag": "text-generation"}
    if not Path(options.model).is_absolute():
        header["base_model"] = options.model
    tags = {"tags": ["shardtune", options.objective, *(["lora"] if is_lora else [])]}
    # An adapter to start from brings its own rank, alpha and targets.
    shown = ALWAYS_SHOWN | (ADAPTER_SHOWN if is_lora and not options.adapter else set())
    settings = {
        name: _without_folders(value) if name in PLACES else value
        for name, value in options.model_dump(mode="json", include=DEFINING).items()
        if name in shown or value != Options.model_fields[name].default
    }
    last = records[saved_step - 1]
    results = {
        "Steps": f"{saved_step:,}" + (f" (the best of {len(records):,})" if saved_step < len(records) else ""),
        "Trained parameters": f"{trainable:,}",
        "Tokens": f"{sum(record['tokens'] for record in records[:saved_step]):,}",
        "Loss at that step": f"{last['loss']:.4f}",
    } | ({"Evaluation loss": f"{last['eval_loss']:.4f}"} if "eval_loss" in last else {})
    table = "\n".join(f"| {name} | {value} |" for name, value in results.items())
    quantized = (
        f" It was trained against the base in {options.quantization}; `shardtune export` merges it into those values."
        if is_lora and options.quantization != "none"
        else ""
    )
    return f"""---
{yaml.safe_dump(header | tags, sort_keys=False)}---

# {"LoRA adapter" if is_lora else "Fine-tuned model"}

Trained with shardtune {VERSION}.{quantized}

{_fenced(_usage(options), "python")}

| Result | |
|---|---|
{table}

![Loss by step](training_loss.png)

## Settings

`run.yaml` has every option, and `shardtune train run.yaml --output_dir NEW` repeats the run.

{_fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), "yaml")}
"""


def _usage(options: Options) -> str:
    """Return code that prompts the model as it was trained: on the quantized base, with its system prompt."""
    is_quantized = options.quantization != "none"
    if options.tune == "full":
        loader, imports = "AutoModelForCausalLM", "from transformers import AutoModelForCausalLM, AutoTokenizer"
    else:
        loader = "AutoPeftModelForCausalLM"
        imports = (
            f"from peft import {loader}\nfrom transformers import AutoTokenizer{', BitsAndBytesConfig' * is_quantized}"
        )
    quantization = f"quantization = BitsAndBytesConfig({_BITSANDBYTES[options.quantization]})\n" if is_quantized else ""
    system = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    return f"""{imports}

folder = "path/to/this/folder"
{quantization}model = {loader}.from_pretrained(folder{", quantization_config=quantization" * is_quantized})
tokenizer = AutoTokenizer.from_pretrained(folder)

messages = {[*system, {"role": "user", "content": "Hello"}]!r}
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
output = model.generate(**prompt, max_new_tokens=64, do_sample=False)
print(tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
"""


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _fenced(text: str, language: str) -> str:
    """Return the text as a Markdown code block that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}{fence}"
