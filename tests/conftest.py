import os
from pathlib import Path

import pytest

# Tiny models gain nothing from threads, and ranks and test workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = [f"tests.support.fixtures.{name}" for name in ("ollama", "option_reader", "trained_runs")]


# Started first, so that no worker is left alone with one of them at the end.
SLOWEST_FILES = ("test_real_model.py", "test_compiled.py", "test_reported_setups.py", "test_out_of_memory.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("two_gpus"):
        import torch

        if torch.cuda.device_count() == 1:
            pytest.skip("NCCL needs a GPU for each rank")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SHARDTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data files, chat templates and model configs, which are not part of this repository."""
    folder = os.environ.get("SHARDTUNE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SHARDTUNE_TEST_DATA does not name a folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.models import tiny_model

    return tiny_model(tmp_path_factory.mktemp("llama"))
