"""`shardtune fetch`: put everything that a run reads from the hub into the local cache."""

from shardtune.base.source import ModelSource
from shardtune.config.adapter_folder import adapter_folder
from shardtune.config.options import Options
from shardtune.console import printable
from shardtune.data.sources import fetch_data


def fetch_run(options: Options) -> None:
    """Download the run's model, tokenizer, adapter and hub data sets, and print the model's folder."""
    source = ModelSource(options)
    # The small things first, so that a wrong name is found before the long download.
    fetch_data(options)
    if options.adapter:
        adapter_folder(options.adapter)
    print(printable(str(source.download())))
