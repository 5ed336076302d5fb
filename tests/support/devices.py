import pytest

from shardtune.parallel.cluster import Task
from shardtune.parallel.devices import claim_device
from tests.support import stand_in

DEVICE = claim_device(Task())

NEEDS_GPU = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU or the stand-in")
NEEDS_STAND_IN = pytest.mark.skipif(not stand_in.IS_ACTIVE, reason="needs the stand-in, to pretend another machine")
