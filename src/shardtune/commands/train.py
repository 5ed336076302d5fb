"""`shardtune train`."""

from shardtune.config.options import Options
from shardtune.launch.start import launch
from shardtune.training.run import run_training


def train_model(options: Options) -> None:
    launch(run_training, options, fork=True)
