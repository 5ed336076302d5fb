"""Fine-tune language models too large for one GPU."""

from shardtune.api import load, save, train
from shardtune.errors import UserError

__all__ = ["UserError", "load", "save", "train"]
