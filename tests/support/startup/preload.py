"""Work that the fork server does once, and that each of the commands and ranks that it starts would do again."""

import os

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

get_checkpoint_conversion_mapping("llama")
# This brings in PEFT, which may open a GPU. A forked process could then not choose its own.
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    import transformers.optimization  # noqa: F401
