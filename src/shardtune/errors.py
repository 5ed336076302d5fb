"""The failures that are reported as one message, without a traceback."""

import re


class UserError(Exception):
    """A mistake that the user can put right. The message names the option or file, the value and the way out."""

    exit_status = 2


class RunError(UserError):
    """A run that was set up correctly and cannot go on: a full disk, no memory left, a diverged loss."""

    exit_status = 1


def is_out_of_device_memory(error: BaseException) -> bool:
    """Whether a GPU allocation failed. PyTorch has an exception for its own allocator, but not for cuBLAS or NCCL."""
    return isinstance(error, RuntimeError) and bool(re.search("out of memory|ALLOC_FAILED", str(error)))
