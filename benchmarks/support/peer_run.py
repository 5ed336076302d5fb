"""One run of a peer, in a process of its own: python -m benchmarks.support.peer_run JOB.json

The job names the model, the starting adapter and the tokenized examples. The result replaces the job's file.
"""

import json
import sys
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback

ON_GPU = torch.cuda.is_available()
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *args, **kwargs):
        self.started = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def load(job):
    dtype = DTYPES[job["precision"]]
    quantization = {
        "none": None,
        "int8": BitsAndBytesConfig(load_in_8bit=True),
        **{
            kind: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=dtype)
            for kind in ("nf4", "fp4")
        },
    }[job["quantization"]]
    model = AutoModelForCausalLM.from_pretrained(
        job["model"],
        dtype=dtype if job["adapter"] else torch.float32,
        device_map={"": 0 if ON_GPU else "cpu"},
        **({"quantization_config": quantization} if quantization else {}),
    )
    return PeftModel.from_pretrained(model, job["adapter"], is_trainable=True) if job["adapter"] else model


def pair(row):
    start = next(place for place, label in enumerate(row["chosen_labels"]) if label != -100)
    replies = {f"{side}_ids": row[f"{side}_input_ids"][start:] for side in ("chosen", "rejected")}
    return {"prompt_ids": row["chosen_input_ids"][:start], **replies}


def make_trainer(job, model, settings, rows, stopwatch):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    class TokenizedDPOTrainer(DPOTrainer):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            return dataset

    settings = {"per_device_train_batch_size": job["batch_size"]} | settings
    settings |= {
        "gradient_accumulation_steps": job["batch_size"] // settings["per_device_train_batch_size"],
        "output_dir": job["folder"],
        "num_train_epochs": 1,
        "learning_rate": job["learning_rate"],
        "lr_scheduler_type": "constant",
        "bf16": job["precision"] == "bf16",
        "use_cpu": not ON_GPU,
        "max_length": None,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    common = {"processing_class": AutoTokenizer.from_pretrained(job["model"]), "callbacks": [stopwatch]}
    if job["objective"] == "dpo":
        dataset = Dataset.from_list([pair(row) for row in rows])
        return TokenizedDPOTrainer(model, args=DPOConfig(**settings), train_dataset=dataset, **common)
    return SFTTrainer(model, args=SFTConfig(**settings), train_dataset=Dataset.from_list(rows), **common)


def trl_trainer(job, settings, rows):
    model, stopwatch = load(job), Stopwatch()
    trainer = make_trainer(job, model, settings, rows, stopwatch)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"seconds": stopwatch.seconds, "losses": losses}


def summed_loss(model, row):
    inputs = {name: torch.tensor([values], device=model.device) for name, values in row.items()}
    return model(**inputs, use_cache=False, num_items_in_batch=1).loss


def trained_tokens(rows):
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def plain_loop(job, settings, rows):
    """A user's own loop, an example at a time and without checkpointing, on PEFT's model or on ours."""
    import shardtune

    same = {name: job[name] for name in ("model", "adapter", "quantization", "precision")}
    model = shardtune.load(**same) if settings.get("loader") == "shardtune" else load(job).train()
    stopwatch, losses = Stopwatch(), []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, job["learning_rate"], weight_decay=0, fused=True)
    for start in range(0, len(rows), job["batch_size"]):
        stopwatch.on_step_begin()
        batch, total = rows[start : start + job["batch_size"]], 0
        for row in batch:
            with torch.autocast(model.device.type, torch.bfloat16, enabled=job["precision"] == "bf16"):
                loss = summed_loss(model, row) / trained_tokens(batch)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(total))
        stopwatch.on_step_end()
    return {"seconds": stopwatch.seconds, "losses": losses}


@torch.no_grad()
def evaluate(job, settings, rows):
    model = load(job).eval()
    return {"losses": [float(sum(summed_loss(model, row) for row in rows)) / trained_tokens(rows)]}


def export(job, settings, rows):
    """The usual recipe, which merges into the 16-bit base."""
    load(job | {"quantization": "none"}).merge_and_unload().save_pretrained(settings["to"])
    AutoTokenizer.from_pretrained(job["model"]).save_pretrained(settings["to"])
    return {}


def chat(job, settings, rows):
    model, tokenizer = load(job).eval(), AutoTokenizer.from_pretrained(job["model"])
    turn = [{"role": "user", "content": settings["prompt"]}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=settings["max_new_tokens"], do_sample=False)
    return {"reply": tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)}


TASKS = {task.__name__: task for task in (trl_trainer, plain_loop, evaluate, export, chat)}


def main():
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()][: job["row_count"]]
    results = [TASKS[settings.pop("task", "trl_trainer")](job, settings, rows) for settings in job["settings"]]
    path.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
