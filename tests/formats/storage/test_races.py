"""Two saves to one path, with the second placed at each step of the first."""

import itertools
import threading
import uuid

import fsspec
import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Storage
from tensorkeep.formats.storage import storage_for
from tensorkeep.formats.storage.file_systems import FileSystemStore
from tests.formats.storage.test_remote import Folders
from tests.formats.stores import begin, every_commit, unguaranteed

pytestmark = unguaranteed


@pytest.fixture
def folders(tmp_path):
    fsspec.register_implementation("folders", Folders, clobber=True)
    return f"folders://{tmp_path.as_posix()}"


@every_commit
@pytest.mark.parametrize("remote", [False, True])
def test_a_first_commit_at_any_moment_is_no_obstacle(tmp_path, folders, monkeypatch, remote, name):
    owner, questions = (
        (FileSystemStore, ("stat", "names")) if remote else (Storage, ("kind", "names"))
    )
    calls, commit_at = itertools.count(), None

    def interrupted(real):
        def ask(*arguments):
            if next(calls) == commit_at:
                tk.save(url, {"w": np.array(1, np.int8)})
            return real(*arguments)

        return ask

    for question in questions:
        monkeypatch.setattr(owner, question, interrupted(getattr(owner, question)))
    for step in itertools.count():
        url = f"{folders if remote else tmp_path}/{uuid.uuid4().hex}/{name}"
        calls, commit_at = itertools.count(), step
        with begin(url, 2, overwrite=True) as writer:
            reached, commit_at = next(calls) > step, None
            writer.commit()
        assert tk.load(url) == {"w": 2}
        if not reached:
            break
    assert step > 0


def test_only_one_thread_creates_a_file_where_that_is_not_atomic(folders, monkeypatch):
    storage, path = storage_for(f"{folders}/file")
    winners, real = [], Folders.mv

    def create(data):
        try:
            storage.swap_file(path, data, None)
        except FileExistsError:
            return
        winners.append(data)

    def overtaken(*arguments):
        if threading.current_thread() is not rival:
            rival.start()
            rival.join(0.5)  # It has to wait for this thread, however long that takes.
        real(*arguments)

    rival = threading.Thread(target=create, args=(b"second",))
    monkeypatch.setattr(Folders, "mv", staticmethod(overtaken))
    create(b"first")
    rival.join()
    assert winners == [storage.read(path, 9)] == [b"first"]
