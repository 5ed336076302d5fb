"""Publishing a file or a folder, with a crash at each of its steps."""

import errno
import itertools
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from shardtune.errors import RunError
from shardtune.files import publish, remove, replacing

MODEL = {"adapter_config.json": "new", "adapter_model.safetensors": "new", "templates/tools.jinja": "new"}


class Crash(BaseException):
    pass


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def content(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def crashing(function, after):
    calls = itertools.count()

    def call(*args):
        if next(calls) == after:
            raise Crash
        return function(*args)

    return call


@pytest.mark.parametrize("before", [{}, {"notes.txt": "mine", "templates/old.jinja": "old"}])
def test_after_a_crash_a_folder_has_its_config_only_if_it_is_whole(tmp_path, monkeypatch, before):
    whole = MODEL | {name: text for name, text in before.items() if text == "mine"}
    for renames in itertools.count():
        draft, target = make(tmp_path / f"draft-{renames}", MODEL), make(tmp_path / f"target-{renames}", before)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", crashing(Path.replace, renames))
            try:
                publish(draft, target)
                break
            except Crash:
                assert "adapter_config.json" not in content(target)
    assert content(target) == whole
    assert renames == (len(MODEL) if before else 1)


def test_the_old_folder_goes_only_once_the_new_one_is_on_disk(tmp_path, monkeypatch):
    draft, target = make(tmp_path / "draft", MODEL), make(tmp_path / "target", {"old": "old"})
    drafted, synced = {path.stat().st_ino for path in [draft, *draft.rglob("*")]}, []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))

    def make_room(path):
        assert set(synced) == drafted
        remove(path)

    publish(draft, target, make_room)
    assert content(target) == MODEL
    assert synced[-1] == tmp_path.stat().st_ino


def test_a_file_system_may_refuse_to_sync_a_folder_but_not_a_file(tmp_path, monkeypatch):
    def refuse(is_refused):
        def fsync(descriptor):
            if is_refused(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "Invalid argument")

        monkeypatch.setattr(os, "fsync", fsync)

    refuse(stat.S_ISDIR)
    with replacing(tmp_path / "file") as draft:
        draft.write_text("first")
    refuse(stat.S_ISREG)
    with pytest.raises(RunError, match="cannot write"), replacing(tmp_path / "file") as draft:
        draft.write_text("second")
    assert content(tmp_path) == {"file": "first"}


def test_the_token_cache_publishes_without_importing_pytorch():
    code = "import sys, shardtune.data.token_cache; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
