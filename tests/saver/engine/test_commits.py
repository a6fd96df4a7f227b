"""What a save commits can be read again, keeps the old permissions and leaves nothing behind."""

import errno
import itertools
import os
import shutil
import stat
import struct
import sys
import threading
import uuid
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import tensorkeep as tk
from tests.saver.faults import Fault, Killed, watching
from tests.support import assert_same, case, run_python, snapshot
from tests.tools.commands import cli

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs locks, links and permissions"),
    pytest.mark.usefixtures("quick"),
]

SHARDED = {"max_shard_size": 80}
KINDS = {
    "native": ("", {}),
    "zstd": ("", {"compression": "zstd"}),
    "bundle": (".ckpt", {}),
    "safetensors": (".safetensors", {}),
    "sharded": (".safetensors", SHARDED),
    "npz": (".npz", {}),
    "hdf5": (".h5", {}),
}
every_kind = pytest.mark.parametrize(("ending", "options"), KINDS.values(), ids=KINDS)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("tensorkeep.formats.storage.local._SYNC_THREADS", 1)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def state(n):
    return {"a": np.full(10, n), "b": np.full(10, -n)}


@contextmanager
def changing(arrays):
    """Change the first and last element of each array between any two calls, in every thread."""
    count = itertools.count()

    def change(*_):
        for array in arrays:
            array[0] = array[-1] = next(count)

    threading.setprofile(change)
    sys.setprofile(change)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def assert_survives_changes(save, path):
    arrays = {name: np.arange(size) for name, size in [("a", 9), ("b", 20_000), ("c", 150_000)]}
    tree = arrays | {"tied_a": arrays["a"], "tied_c": arrays["c"]}
    save(tree)  # Imports would be slow under the hook.
    with changing(arrays.values()):
        save(tree)
    tk.verify(path)
    inner = {key: values[1:-1] for key, values in tk.load(path).items()}
    assert_same(inner, {key: values[1:-1] for key, values in tree.items()})


@every_kind
@pytest.mark.parametrize("remote", [False, True])
def test_arrays_that_change_meanwhile_pass_their_checksums(tmp_path, ending, options, remote):
    path = f"memory://{uuid.uuid4().hex}/m{ending}" if remote else tmp_path / f"m{ending}"
    assert_survives_changes(lambda tree: tk.save(path, tree, overwrite=True, **options), path)


def test_arrays_that_change_under_a_manager_or_a_background_save_do_too(tmp_path):
    path, steps = tmp_path / "m", itertools.count(1)
    assert_survives_changes(lambda tree: tk.save_async(path, tree, overwrite=True).result(), path)
    with tk.CheckpointManager(tmp_path / "run", tk.StepBasedCheckpoints(1, 1)) as run:
        assert_survives_changes(
            lambda tree: (run.save(next(steps), tree), run.wait()), run.directory
        )


@every_kind
@pytest.mark.parametrize("stem", ["step:100", "a::b", "..a\n", "fold-1-of-5", "m_10000.weights"])
def test_any_name_that_is_written_is_read(tmp_path, stem, ending, options):
    path = tmp_path / (stem + ending.replace(".h5", ".hdf5"))
    for n in (1, 2):
        tk.save(path, state(n), overwrite=True, **options)
        assert_same(tk.load(path), state(n))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a\\b.safetensors", SHARDED),
        ("no-ending", {"format": "safetensors", **SHARDED}),
        ("5.orbax-checkpoint-tmp/m", {}),
    ],
)
def test_so_are_these_names(tmp_path, name, options):
    tk.save(tmp_path / name, state(1), **options)
    assert_same(tk.load(tmp_path / name), state(1))


@pytest.mark.parametrize("format", ["safetensors", "npz", "hdf5"])
@pytest.mark.parametrize("name", ["saved_model.pb", "m.data-00000-of-00001", "_METADATA"])
def test_a_name_that_would_be_taken_for_another_format_is_refused(tmp_path, name, format):
    with pytest.raises(tk.InvalidArgumentError, match="belongs to another format"):
        tk.save(tmp_path / name, state(1), format=format)
    assert not os.listdir(tmp_path)


@pytest.mark.filterwarnings("default:.*not a .pb file")
def test_a_foreign_ending_warns_unless_the_format_is_given(tmp_path):
    source = tmp_path / "m.gguf"
    tk.save(source, state(1), format="native")
    for name, save in {
        "a.gguf": lambda path: tk.save(path, state(1)),
        "b.ONNX": lambda path: tk.save_async(path, state(1)).result(),
        "c.tflite": lambda path: tk.convert(source, path),
    }.items():
        with pytest.warns(tk.CheckpointWarning, match=f"not a {name[1:]} file"):
            save(tmp_path / name)
        assert_same(tk.load(tmp_path / name), state(1))
    assert "not a .pb file" in cli("convert", source, tmp_path / "d.pb").stderr
    tk.save(tmp_path / "v1.5", state(1))


def kills(start, save):
    """Kill `save` at each of its operations in turn, and give the copy of `start` that it left."""
    start.mkdir(exist_ok=True)
    for at in itertools.count():
        folder, fault = start.with_name(f"at{at}"), Fault("kill", at)
        shutil.copytree(start, folder)
        with watching(fault), suppress(Killed):
            save(folder)
        if not fault.struck:
            assert at > 5
            return
        yield folder


def layout(folder):
    """Return the paths under a folder, less the random part of a native data folder's name."""
    found = (path.relative_to(folder).parts for path in folder.rglob("*"))
    return sorted(["data" if p.startswith("data-") else p for p in parts] for parts in found)


@every_kind
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.slow
def test_a_later_save_clears_up_after_one_killed_at_any_moment(tmp_path, ending, options, first):
    name, old = f"m{ending}", {} if first else state(1)
    tk.save(tmp_path / "clean" / name, state(3), **options)
    if old:
        tk.save(tmp_path / "start" / name, old, **options)
    for folder in kills(
        tmp_path / "start", lambda at: tk.save(at / name, state(2), overwrite=True, **options)
    ):
        try:
            loaded = tk.load(folder / name)
        except (tk.CheckpointNotFoundError, tk.CorruptCheckpointError):
            loaded = {}
        assert_same(loaded, state(2) if loaded and loaded["a"][0] == 2 else old)
        tk.save(folder / name, state(3), overwrite=bool(loaded), **options)
        assert_same(tk.load(folder / name), state(3))
        assert layout(folder) == layout(tmp_path / "clean")


@pytest.mark.parametrize(("old", "killed"), [({}, SHARDED), (SHARDED, {}), (SHARDED, SHARDED)])
@pytest.mark.slow
def test_it_does_so_when_the_number_of_shards_changes_and_spares_neighbours(tmp_path, old, killed):
    tk.save(tmp_path / "start" / "m.safetensors", state(1), **old)
    tk.save(tmp_path / "start" / "m-best.safetensors", state(9), **SHARDED)
    for folder in kills(
        tmp_path / "start",
        lambda at: tk.save(at / "m.safetensors", state(2), overwrite=True, **killed),
    ):
        tk.save(folder / "m.safetensors", state(3), overwrite=True)
        assert [name for name in os.listdir(folder) if "best" not in name] == ["m.safetensors"]
        assert_same(tk.load(folder / "m-best.safetensors"), state(9))


@pytest.mark.parametrize("name", ["m", "m.ckpt", "m.safetensors", "m" * 60 + ".ckpt"])
@pytest.mark.slow
def test_a_saver_clears_up_after_a_killed_save_of_another_step(tmp_path, name):
    def save(folder, step=1):
        tk.Saver({"w": tk.Variable(np.arange(3))}).save(None, folder / name, step)

    for folder in kills(tmp_path / "start", save):
        kept = ("checkpoint", f"{name}-2")
        with suppress(tk.CheckpointError):
            tk.verify(folder / f"{name}-1")
            kept += (f"{name}-1",)
        save(folder, 2)
        with suppress(OSError):  # An empty folder may be the user's, or a live save's.
            (folder / f"{name}-1").rmdir()
        assert [each for each in os.listdir(folder) if not each.startswith(kept)] == []
        for each in kept[1:]:
            assert_same(tk.load(folder / each), {"w": np.arange(3)})


def test_a_checkpoint_object_does_so_too_and_spares_what_was_committed(tmp_path):
    tk.save(tmp_path / "m-8", state(1))
    (tmp_path / "m-8" / "tensorkeep.json").unlink()
    (tmp_path / "m-9.data-00000-of-00001").write_bytes(b"its index was lost")
    before = snapshot(tmp_path)
    with watching(Fault("kill", 5)), pytest.raises(Killed):
        tk.save(tmp_path / "m-7", state(1))
    assert os.listdir(tmp_path / "m-7")
    tk.Checkpoint(w=tk.Variable(np.arange(3))).save(tmp_path / "m")
    assert not (tmp_path / "m-7").exists()
    assert before.items() <= snapshot(tmp_path).items()


def test_our_own_staging_file_is_no_stranger(tmp_path):
    (tmp_path / f".tensorkeep.json.staging-{'0' * 16}").touch()
    tk.save(tmp_path, state(1))
    assert_same(tk.load(tmp_path), state(1))


def set_modes(folder, files, directories):
    for path in folder.rglob("*"):
        path.chmod(directories if path.is_dir() else files)


def modes(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")}


@every_kind
@pytest.mark.parametrize("allowed", [(0o600, 0o700), (0o664, 0o775), (0o440, 0o750)], ids=str)
def test_an_overwrite_keeps_the_permissions(tmp_path, ending, options, allowed):
    tk.save(path := tmp_path / f"m{ending}", state(1), **options)
    assert modes(tmp_path) <= {(False, 0o644), (True, 0o755)}
    set_modes(tmp_path, *allowed)
    before, more = modes(tmp_path), state(2) | {"c": np.ones(40_000)}
    for save in (
        lambda: tk.save(path, more, overwrite=True, **options),
        lambda: tk.save_async(path, more, overwrite=True, **options).result(),
        lambda: cli("convert", path, path, "--overwrite"),
        lambda: tk.save(path, more, overwrite=True, **options),
    ):
        save()
        assert modes(tmp_path) == before
        assert_same(tk.load(path), more)


@every_kind
def test_private_values_are_at_no_moment_open_to_others(tmp_path, ending, options):
    tk.save(path := tmp_path / f"m{ending}", state(1), **options)
    set_modes(tmp_path, 0o600, 0o700)
    exposed = set()

    def look(*_):
        for each in (tmp_path if ending else path).iterdir():
            with suppress(FileNotFoundError):
                if each.stat().st_mode & 0o077 and (each.is_file() or any(each.iterdir())):
                    exposed.add(each.name)

    with watching(look):
        tk.save(path, state(2), overwrite=True, **options)
    assert [name for name in exposed if not name.startswith(".checkpoint.")] == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ACLs")
def test_an_overwrite_keeps_an_acl_and_inherits_none(tmp_path):
    # User 1234 may read.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = b"\2\0\0\0" + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    path, name = tmp_path / "m.npz", "system.posix_acl_access"
    tk.save(path, state(1))
    try:
        os.setxattr(path, name, acl)
    except OSError:
        return  # This file system has none to lose.
    tk.save(path, state(2), overwrite=True)
    assert os.getxattr(path, name) == acl
    os.removexattr(path, name)
    os.setxattr(tmp_path, "system.posix_acl_default", acl)
    tk.save(path, state(3), overwrite=True)
    assert name not in os.listxattr(path)


def test_a_full_disk_has_its_errno_in_every_format(tmp_path):
    script = f"""
import resource, signal, numpy, tensorkeep as tk
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for ending, options in {list(KINDS.values())}:
    try:
        tk.save("m" + ending, dict(w=numpy.random.default_rng(0).random(99_000)), **options)
    except tk.StorageError as error:
        print(error.errno)
"""
    result = run_python("-B", "-c", script, cwd=tmp_path)
    assert result.stdout.split() == [str(errno.EFBIG)] * len(KINDS), result.stderr
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("new", [{"c": np.ones(10, int)}, state(1) | {"a": np.ones(10)}])
def test_a_graph_file_that_no_longer_fits_is_named_and_kept(tmp_path, new):
    tk.save(path := tmp_path / "m.ckpt", state(1))
    (tmp_path / "m.ckpt.meta").write_bytes(b"graph")
    tk.save(path, state(2), overwrite=True)
    with pytest.warns(tk.CheckpointWarning, match=r"m\.ckpt\.meta.* the old 'a'"):
        tk.save(path, new, overwrite=True)
    assert_same(tk.load(path), new)
    assert (tmp_path / "m.ckpt.meta").read_bytes() == b"graph"


def test_so_is_that_of_a_saved_model(tmp_path):
    folder = case("tf2-saved-model").copied_to(tmp_path / "copy").path
    (folder / "saved_model.pb").touch()
    prefix = tk.open(folder).path
    tk.convert(prefix, prefix, format="tf-bundle", overwrite=True)
    with pytest.warns(tk.CheckpointWarning, match=r"saved_model\.pb"):
        tk.save(prefix, state(1), format="tf-bundle", overwrite=True)
