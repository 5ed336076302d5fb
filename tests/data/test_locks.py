"""Waiting for a cache that another process is filling."""

import threading
import time

import pytest
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock

from shardtune.errors import RunError
from shardtune.locks import holding, watching_hub_locks


def test_a_wait_is_announced_and_outlasts_the_timeout_while_the_holder_lives(tmp_path, capsys):
    held = threading.Event()

    def hold():
        with holding(tmp_path / "entry.lock", "working", 1):
            held.set()
            time.sleep(4)
            (tmp_path / "done").touch()

    threading.Thread(target=hold).start()
    held.wait()
    with holding(tmp_path / "entry.lock", "working", 1.5):
        assert (tmp_path / "done").exists()
    assert capsys.readouterr().err.count("Waiting for another process, which is working") == 1


def test_a_frozen_holder_ends_the_wait(tmp_path):
    with (
        FileLock(tmp_path / "entry.lock"),
        pytest.raises(RunError, match=r"no progress for 1 s.*entry\.lock"),
        holding(tmp_path / "entry.lock", "working", 1),
    ):
        pass


def test_the_hubs_lock_is_announced_and_waited_for_while_the_download_grows(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(constants, "FILELOCK_LOG_EVERY_SECONDS", 0.2)
    lock, blobs = tmp_path / ".locks/models--a--b/etag.lock", tmp_path / "models--a--b/blobs"
    blobs.mkdir(parents=True)

    def download():
        for size in range(10):
            (blobs / "etag.incomplete").write_bytes(bytes(size))
            time.sleep(0.2)

    with FileLock(lock), pytest.raises(RunError, match="downloading the same model"), watching_hub_locks(1):
        downloading = threading.Thread(target=download)
        downloading.start()
        with WeakFileLock(lock):
            pass
    assert not downloading.is_alive()
    assert capsys.readouterr().err.count("Waiting for another process") == 1
