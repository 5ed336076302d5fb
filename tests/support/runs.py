"""Run folders around an adapter that PEFT wrote, for the commands that take a finished run."""

import torch

from shardtune.commands.export import export_run
from shardtune.config.export_options import ExportOptions
from shardtune.config.options import Options
from shardtune.config.run_file import write_run_file
from tests.support.reference import write_adapter

IDS = torch.arange(3, 259, 7)[None]


def peft_run(model, folder, options=None, **lora):
    write_adapter(model, folder, **lora)
    write_run_file(Options(model=str(model), precision="fp32", **options or {}).resolved(), folder / "run.yaml")
    return folder


def export(run, to, **options):
    export_run(run, ExportOptions(to=str(to), **options))
    return to


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits.float()
