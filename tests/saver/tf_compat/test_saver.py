import os
import threading
import tracemalloc

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.storage.local_files import InputFile, OutputFile
from tests.support import AT, assert_same, case, digest, flip_bit, random_tensor

SAVERS = {
    "bulk": lambda **options: tk.Saver(builder=tk.BulkSaverBuilder(), **options),
    "base": lambda **options: tk.Saver(builder=tk.BaseSaverBuilder(), **options),
    "sharded": lambda **options: tk.Saver(sharded=True, **options),
    "multi": tk.MultiDeviceSaver,
}
CPUS = ["/cpu:0", "/cpu:1", "/cpu:2"]


def session():
    return tk.Session(config=tk.SessionConfig(device_count={"CPU": 3}))


@pytest.fixture
def sess():
    with session() as made:
        yield made


def names_in(folder):
    return sorted(
        {name.partition(".index")[0] for name in os.listdir(folder) if ".data-" not in name}
    )


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("make", SAVERS.values(), ids=SAVERS)
@pytest.mark.parametrize("name", ["model.ckpt", "model"])
def test_every_strategy_saves_and_restores_to_another_partitioning(tmp_path, make, name):
    values = {d: random_tensor(d, (7, 9)) for d in ("float32", "float16", "string")}
    with session() as sess:
        for dtype, value in values.items():
            tk.PartitionedVariable(value, name=dtype, parts=3, devices=CPUS)
        tk.Variable(np.int64(4), name="step", device="/cpu:1")
        path = make().save(sess, tmp_path / name)
    assert tk.verify(tmp_path).format == ("native" if name == "model" else "tf-bundle")
    assert_same({dtype: tk.load(path)[dtype] for dtype in values}, values)
    with session() as sess:
        again = {
            d: tk.PartitionedVariable(v[::-1], name=d, parts=[2, 7], axis=1, devices=CPUS)
            for d, v in values.items()
        }
        make().restore(sess, path)
        assert_same(sess.run(again), values)


@pytest.mark.parametrize(("kind", "files"), [("bulk", 1), ("sharded", 3), ("multi", 3)])
def test_sharding_gives_each_device_a_data_file(sess, tmp_path, kind, files):
    tk.PartitionedVariable(np.ones(6), name="w", parts=3, devices=CPUS)
    SAVERS[kind]().save(sess, tmp_path / "m.ckpt")
    assert [file.stat().st_size for file in tmp_path.glob("*.data-*")] == [48 // files] * files


def test_devices_are_written_and_read_side_by_side(sess, tmp_path, monkeypatch):
    w = tk.PartitionedVariable(np.arange(6.0), name="w", parts=3, devices=CPUS)
    barrier, met = threading.Barrier(3, timeout=30), []
    for kind, method in ((OutputFile, "seek"), (InputFile, "read_into")):
        original = getattr(kind, method)

        def meeting(file, *arguments, real=original):
            if not file.path.endswith((".index", "checkpoint")):
                met.append(barrier.wait())
            return real(file, *arguments)

        monkeypatch.setattr(kind, method, meeting)
    saver = tk.MultiDeviceSaver([w])
    saver.restore(saver.save(tmp_path / "m.ckpt"))
    assert len(met) == 6


def test_the_base_builder_holds_one_tensor_at_a_time(sess, tmp_path):
    variables = [tk.Variable(np.ones(1 << 17), name=f"v{n}") for n in range(12)]
    path, peaks = tk.Saver().save(sess, tmp_path / "m.ckpt"), []
    tracemalloc.start()
    for builder in (tk.BulkSaverBuilder(), tk.BulkSaverBuilder(), tk.BaseSaverBuilder()):
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        tk.Saver(variables, builder=builder).restore(sess, path)
        peaks.append((tracemalloc.get_traced_memory()[1] - before) / (1 << 20))
    tracemalloc.stop()
    assert peaks[1] >= 12
    assert peaks[2] < 3


@pytest.mark.parametrize("make", SAVERS.values(), ids=SAVERS)
def test_no_strategy_changes_a_variable_when_data_is_damaged(sess, tmp_path, make):
    variables = [
        tk.Variable([1.0], name=name, device=d) for name, d in zip("abc", CPUS, strict=True)
    ]
    path = make().save(sess, tmp_path / "m.ckpt")
    last = max(tmp_path.glob("*.data-*"))
    flip_bit(last, 8 * last.stat().st_size - 1)
    for each in variables:
        each.assign([2.0])
    with pytest.raises(tk.CorruptCheckpointError):
        make().restore(sess, path)
    assert sess.run(variables) == [2.0] * 3


def test_forms_of_var_list(sess, tmp_path):
    w, p = tk.Variable(1, name="w"), tk.PartitionedVariable(np.ones(4), name="p", parts=2)
    for var_list, keys in [
        (None, ["p", "w"]),
        ({w, *p}, ["p", "w"]),
        ((w, p), ["p", "w"]),
        ({"x": w, "y": list(p)}, ["x", "y"]),
    ]:
        assert sorted(tk.load(tk.Saver(var_list).save(sess, tmp_path / "m.ckpt"))) == keys
    assert tk.Saver([], allow_empty=True).save(sess, tmp_path / "none") is None
    with pytest.raises(tk.InvalidArgumentError, match="do not make up"):
        tk.Saver([p.parts[0]]).save(sess, tmp_path / "half")


def test_steps_and_the_state_file(sess, tmp_path):
    step = tk.Variable(7, name="global_step")
    assert tk.latest_checkpoint(tmp_path) is None
    assert tk.Saver().save(sess, os.fsencode(tmp_path / "é.ckpt"), step) == f"{tmp_path}/é.ckpt-7"
    padded = tk.Saver(pad_step_number=True).save(sess, tmp_path / "m", 0, "other")
    tk.Saver().save(sess, tmp_path / "quiet", write_state=False)
    assert padded == tk.latest_checkpoint(tmp_path, "other") == f"{tmp_path}/m-00000000"
    assert tk.latest_checkpoint(tmp_path) == f"{tmp_path}/é.ckpt-7"
    assert str(tmp_path) not in (tmp_path / "checkpoint").read_text()
    for arguments in [("absent/m",), ("checkpoint",), ("m", None, "a/b"), ("m", 1.5)]:
        with pytest.raises(tk.InvalidArgumentError):
            tk.Saver().save(sess, tmp_path / arguments[0], *arguments[1:])


@pytest.mark.parametrize("name", ["m.ckpt", "m"])
def test_only_this_savers_oldest_checkpoints_are_deleted(sess, tmp_path, name):
    tk.Variable(1)
    tk.Saver().save(sess, tmp_path / name, 0)
    saver = tk.Saver(max_to_keep=2)
    for step in (1, 2, 3, 2, 4):
        saver.save(sess, f"{tmp_path}/{'./' * step}{name}", step)
    assert names_in(tmp_path) == ["checkpoint", *(f"{name}-{n}" for n in (0, 2, 4))]
    listed = tk.get_checkpoint_state(tmp_path).all_model_checkpoint_paths
    assert listed == list(map(os.path.normpath, saver.last_checkpoints))


@pytest.mark.parametrize("keep", [None, 0])
def test_without_a_limit_nothing_is_deleted(sess, tmp_path, keep):
    saver = tk.Saver([tk.Variable(1)], max_to_keep=keep)
    paths = [saver.save(sess, tmp_path / "m", step) for step in range(7)]
    assert (len(names_in(tmp_path)), saver.last_checkpoints) == (8, [])
    assert tk.get_checkpoint_state(tmp_path).all_model_checkpoint_paths == paths[-1:]


@pytest.mark.parametrize(
    ("minutes", "left"), [(range(40, 281, 40), [80, 160, 240, 280]), (range(300, 307), [300, 306])]
)
def test_one_checkpoint_an_hour_is_spared(sess, tmp_path, minutes, left):
    minute = 0
    saver = tk.Saver([tk.Variable(1)], False, False, 1, 1.0, clock=lambda: 60 * minute)
    for minute in minutes:
        saver.save(sess, tmp_path / "m", minute)
    assert sorted(int(path.name[2:]) for path in tmp_path.glob("m-*")) == left


def test_trap_a_recovered_surplus_shrinks_at_once(sess, tmp_path):
    run = case("tf1-steps-directory").copied_to(tmp_path / "copy").path
    saver = tk.Saver([tk.Variable(1)], max_to_keep=2)
    earlier = tk.get_checkpoint_state(run).all_model_checkpoint_paths
    saver.recover_last_checkpoints([run / "absent", *earlier])
    assert saver.last_checkpoints == earlier
    saver.save(sess, run / "model.ckpt", 1100)
    assert names_in(run) == ["checkpoint", "model.ckpt-1000", "model.ckpt-1100"]
    assert len(os.listdir(run)) == 5


def test_trap_an_unreadable_state_file_is_no_fresh_start(tmp_path):
    for text in ("model_checkpoint_path: ", 'model_checkpoint_path: "gone"'):
        (tmp_path / "checkpoint").write_text(text)
        with pytest.raises(tk.CheckpointError, match="checkpoint"):
            tk.latest_checkpoint(tmp_path)


def test_trap_reshape_is_needed_and_also_works_through_a_graph(sess):
    path = case("pair-mlp-objects").path
    stored = tk.load(case("pair-mlp-names").path)["logits/kernel"]
    flat = tk.PartitionedVariable(np.zeros(18, np.float32), name="logits/kernel", parts=4)
    with pytest.raises(tk.MismatchError, match="shape"):
        tk.Saver().restore(sess, path)
    tk.Saver(reshape=True).restore(sess, path)
    assert_same(sess.run(flat), stored.ravel())
    with pytest.raises(tk.MismatchError, match="shape"):
        tk.Saver({"logits/bias": flat}, reshape=True).restore(sess, path)


@pytest.fixture
def swapped(tmp_path):
    """Two checkpoints in which the names a (1) and b (2) sit at each other's keys."""
    a, b = tk.Variable(1, name="a"), tk.Variable(2, name="b")
    return tk.Checkpoint(x=a, y=b).write(tmp_path / "1"), tk.Checkpoint(x=b, y=a).write(
        tmp_path / "2"
    )


def test_trap_nothing_stale_misleads_a_second_restore(swapped):
    a = tk.Variable(0, name="a")
    saver = tk.Saver([a])
    for path in swapped:
        saver.restore(None, path)
        assert a.numpy() == 1
    first = tk.saver_from_object_based_checkpoint(swapped[0], [a])
    with pytest.raises(tk.MismatchError, match="here it is at"):
        first.restore(None, swapped[1])
    assert a.numpy() == 1


@pytest.mark.parametrize("kind", [tk.Saver, tk.MultiDeviceSaver])
def test_trap_a_cached_saver_is_used_only_for_its_own_mapping(swapped, kind):
    a = tk.Variable(0, name="a")
    cached = kind({f"x{AT}": a})
    assert tk.saver_from_object_based_checkpoint(swapped[0], [a], cached_saver=cached) is cached
    other = tk.saver_from_object_based_checkpoint(os.fsencode(swapped[1]), [a], cached_saver=cached)
    assert (other is cached, type(other)) == (False, kind)
    other.restore(None, swapped[1])
    assert a.numpy() == 1
    base = tk.saver_from_object_based_checkpoint(
        swapped[0], [a], tk.BaseSaverBuilder(), None, cached
    )
    assert (base is cached, base._strategy.threads) == (False, 1)


def test_the_bridge_takes_the_sessions_variables_or_a_given_mapping(swapped):
    with session() as sess:
        a = tk.Variable(0, name="a")
        tk.saver_from_object_based_checkpoint(swapped[0]).restore(sess, swapped[0])
        assert sess.run(a) == 1
        saver = tk.saver_from_object_based_checkpoint("unopened", names_to_keys={"a": f"y{AT}"})
        saver.restore(sess, swapped[0])
        assert sess.run(a) == 2


def test_the_bridge_lists_missing_unused_and_nearest_names():
    variables = [tk.Variable(0, name=name) for name in ("logit/bias", "global_step")]
    with pytest.raises(tk.MissingVariablesError) as caught:
        tk.saver_from_object_based_checkpoint(case("pair-mlp-objects").path, variables)
    for fact in ("'logit/bias' is missing", "nearest: 'logits/bias'", "'hidden1/kernel'", "1 of 2"):
        assert fact in str(caught.value)
    with pytest.raises(tk.NoObjectGraphError):
        tk.saver_from_object_based_checkpoint(case("pair-mlp-names").path, variables)


def test_trap_an_ambiguous_name_lists_its_keys_until_the_user_chooses():
    source, gain = case("tf2-tied-cycle-unnamed"), tk.Variable(np.zeros(3, np.float32))
    with pytest.warns(tk.CheckpointWarning):
        mapping = tk.object_graph_key_mapping(source.path)
    for names_to_keys in (None, mapping, mapping | {"other": "key"}):
        with pytest.raises(tk.MismatchError) as caught:
            tk.saver_from_object_based_checkpoint(source.path, [gain], names_to_keys=names_to_keys)
        assert list(caught.value.keys) == source.expected["ambiguous_names"]["Variable"]
    mapping["Variable"] = key = f"model/decoder/gain{AT}"
    tk.saver_from_object_based_checkpoint(source.path, [gain], None, mapping).restore(
        None, source.path
    )
    assert digest(gain.numpy()) == source.expected["tensors"][key]["sha256"]


def test_a_saver_made_for_one_name_refuses_another_at_its_key(swapped, tmp_path):
    saver = tk.saver_from_object_based_checkpoint(swapped[0], [tk.Variable(0, name="a")])
    with pytest.raises(tk.MismatchError, match="that is 'other'"):
        saver.restore(None, tk.Checkpoint(x=tk.Variable(9, name="other")).write(tmp_path / "3"))
