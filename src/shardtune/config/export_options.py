"""The options of the commands that take a finished run."""

from typing import Literal

from shardtune.config.options import _Group, option


class ExportOptions(_Group):
    """Export"""

    to: str = option(..., "A new or empty folder, or for GGUF a file name that ends in `.gguf`.", min_length=1)
    format: Literal["merged", "compressed-tensors", "gguf"] = option("merged", "What to write.")
    scheme: Literal["fp32", "bf16", "fp16", "int4", "int8", "fp8", "q8_0"] | None = option(
        None,
        "How weights are stored. merged: fp32, bf16, fp16 (default: as the base). "
        "compressed-tensors: int4 (default), int8, fp8. gguf: fp16 (default), bf16, q8_0.",
    )
    base: Literal["trained", "original"] = option(
        "trained", "Merge into the decoded weights that the adapter was trained against, or into the 16-bit source."
    )
    model: str | None = option(None, "Where the base is, if it has moved, or the 16-bit source of a quantized base.")
    check: bool | None = option(
        None,
        "Report the export's loss beside the run's, and fail if it is broken. Default: only for compressed-tensors.",
    )
    check_samples: int = option(256, "Examples that `check` scores of each data set: the held-out ones, if any.", ge=1)
    nproc: int | None = option(None, "Ranks for `check`. Default: every visible GPU, else 1.", ge=1)
    trust_remote_code: bool = option(False, "Run Python code from the base's repository.")


class ChatOptions(_Group):
    """Chat"""

    prompt: str | None = option(None, "Reply to this text and stop. Default: read turns from the terminal.")
    system_prompt: str | None = option(None, "The system turn. Default: the run's.")
    temperature: float = option(0.0, "Sample at this temperature. 0 takes the likeliest token.", ge=0)
    max_new_tokens: int = option(512, "The longest reply.", ge=1)
    model: str | None = option(None, "Where the base is, if it has moved.")
    trust_remote_code: bool = option(False, "Run Python code from the base's repository.")
