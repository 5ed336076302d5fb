"""The stand-in must itself notice what it is there for."""

import pytest
import torch

from tests.support.commands import run_ranks
from tests.support.devices import NEEDS_STAND_IN

pytestmark = [pytest.mark.gpu, NEEDS_STAND_IN]


def double_on_another_stream(waits):
    values, stream = torch.arange(3.0, device="cuda"), torch.cuda.Stream()
    if waits:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        return (values * 2).tolist()


def test_a_read_that_no_wait_orders_is_a_race():
    assert run_ranks(1, double_on_another_stream, True) == [[0, 2, 4]]
    with pytest.raises(RuntimeError, match="a race"):
        run_ranks(1, double_on_another_stream, False)


def test_tensors_of_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="cuda") + torch.ones(3)
