"""The files that describe a run's model: in its result, and beside each checkpoint."""

from pathlib import Path

from shardtune.adapters.base_check import sample_tensors, write_base_file
from shardtune.adapters.peft_files import peft_config
from shardtune.data.prepare import Data
from shardtune.export.tokenizer_files import save_tokenizer
from shardtune.export.trained import save_prepared, write_adapter_config
from shardtune.export.writer import write_generation_config
from shardtune.model.assembly import Prepared
from shardtune.parallel.agree import on_first_rank


class ResultFiles:
    """Making one is collective. It samples the base at once, since its files may change while the run goes on."""

    def __init__(self, prepared: Prepared, data: Data) -> None:
        self._prepared, self._data = prepared, data
        source = prepared.source
        self._adapter_config = None if prepared.tuning.full else peft_config(prepared.tuning, source)
        self._base_samples = on_first_rank(prepared.ranks, lambda: sample_tensors(source.weight_files()))

    def save_model(self, folder: Path) -> None:
        """Write the adapter, or the whole model after full tuning. Collective."""
        save_prepared(self._prepared, folder, self._data.stop_token_ids)
        if self._adapter_config and self._prepared.ranks.is_first:
            write_base_file(self._base_samples, folder)

    def save_description(self, folder: Path) -> None:
        """Write what reading a checkpoint as an adapter needs. Not collective."""
        if self._adapter_config:
            write_adapter_config(self._adapter_config, folder)
            write_base_file(self._base_samples, folder)
        save_tokenizer(self._data.tokenizer, folder, self._prepared.source)
        write_generation_config(self._prepared.source, folder, self._data.stop_token_ids)
