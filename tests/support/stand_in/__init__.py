"""A stand-in for the CUDA driver, under PyTorch's real CUDA build. docs/gpu-checks.md says what it can show."""

import os

IS_ACTIVE = "STAND_IN_ARCH" in os.environ
