import pytest
import torch

from shardtune.parallel.cluster import Task
from shardtune.parallel.devices import claim_device
from tests.support import stand_in

DEVICE = claim_device(Task())

TWO_RANKS = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
NEEDS_GPU = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU or the stand-in")
NEEDS_STAND_IN = pytest.mark.skipif(not stand_in.IS_ACTIVE, reason="needs the stand-in, to pretend another machine")
