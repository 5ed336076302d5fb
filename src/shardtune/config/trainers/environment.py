"""Keys that other trainers turn into environment variables: the visible GPUs, and where W&B sends a run."""

import os
import sys

from shardtune.config.given import as_list
from shardtune.config.trainers.table import Translation

# These name a run in W&B, or say whether it is sent. A config cannot set any other variable.
WANDB_VARIABLES = (
    *("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_RUN_ID", "WANDB_RUN_GROUP", "WANDB_TAGS", "WANDB_NOTES"),
    "WANDB_MODE",
)


def show_gpus(out: Translation, key: str, devices: str) -> None:
    """Set CUDA_VISIBLE_DEVICES at once, since the ranks that a batch is multiplied by are counted from it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == devices:
        return
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        raise out.refusal(key, f"this process uses a GPU already, so start it with CUDA_VISIBLE_DEVICES={devices}")
    os.environ["CUDA_VISIBLE_DEVICES"] = devices


def reports_to_wandb(out: Translation) -> bool:
    return "wandb" in as_list(out.get("report_to") or [])


def direct_wandb(out: Translation, variables: dict[str, str]) -> None:
    """Send the run where these variables say, or nowhere.

    An offline run leaves W&B out altogether: `run.yaml` holds no variables, so resuming from it would upload.
    """
    if not reports_to_wandb(out):
        return
    if variables.get("WANDB_MODE", "online") != "online":
        out.set(report_to=[name for name in out.options["report_to"].value if name != "wandb"])
        if not reports_to_wandb(out):
            out.differences.append(f"W&B is {variables['WANDB_MODE']}, so it is left out; see metrics.jsonl")
            return
    out.environment |= variables
