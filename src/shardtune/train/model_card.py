"""The model card: what was trained, on what and how. It may be published, so it holds no local path."""

import re
from pathlib import Path
from typing import Any

import yaml

from shardtune.config.options import Options
from shardtune.console import printable
from shardtune.train.history import Record
from shardtune.train.identity import DEFINING, LOCATIONS
from shardtune.version import VERSION

ALWAYS_SHOWN = {"tune", "objective", "quantization", "lr_scheduler_type", "seed"}
ADAPTER_SHOWN = {"lora_r", "lora_alpha", "lora_dropout", "lora_target_modules"}
PLACES = {name for names in LOCATIONS.values() for name in names}


def model_card(options: Options, records: list[Record], saved_step: int, trainable: int) -> str:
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
    auto_class = "peft import AutoPeftModelForCausalLM" if is_lora else "transformers import AutoModelForCausalLM"
    quantized = (
        f" It was trained against the base in {options.quantization}; `shardtune export` merges it into those values."
        if is_lora and options.quantization != "none"
        else ""
    )
    return f"""---
{yaml.safe_dump(header | tags, sort_keys=False)}---

# {"LoRA adapter" if is_lora else "Fine-tuned model"}

Trained with shardtune {VERSION}.{quantized}

```python
from {auto_class}

model = {auto_class.split()[-1]}.from_pretrained("path/to/this/folder")
```

| Result | |
|---|---|
{table}

![Loss by step](training_loss.png)

## Settings

`run.yaml` has every option, and `shardtune train run.yaml --output_dir NEW` repeats the run.

{_fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))}
"""


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{printable(text)}{fence}"
