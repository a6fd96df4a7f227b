import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.runtime.devices.buffer import Buffer
from tensorkeep.saver.engine.strategy import Strategy
from tests.support import AT, case, digest, flip_bit

NAMES = case("pair-mlp-names")


def mlp_variables():
    return {
        name: tk.Variable(np.zeros(t["shape"], t["dtype"]), name=name, device=f"/cpu:{n % 2}")
        for n, (name, t) in enumerate(NAMES.expected["tensors"].items())
    }


@pytest.fixture
def sess():
    with tk.Session(config=tk.SessionConfig(device_count={"CPU": 2})) as session:
        yield session


@pytest.fixture(params=["staged", "checked first"])
def staging(request, monkeypatch):
    if request.param != "staged":
        monkeypatch.setattr(tk.Saver, "_default_strategy", Strategy(staging_bytes=100))


@pytest.mark.usefixtures("staging")
@pytest.mark.parametrize("source", ["names", "objects", "native objects", "native names"])
def test_restores_onto_two_devices_from_either_kind(sess, tmp_path, source):
    path = case("pair-mlp-names" if source == "names" else "pair-mlp-objects").path
    if source.startswith("native"):
        path = tk.convert(path, tmp_path, keys="names" if "names" in source else None).target
    variables = mlp_variables()
    tk.Saver().restore(sess, path)
    for name, value in sess.run(variables).items():
        assert digest(value) == NAMES.expected["tensors"][name]["sha256"]
    assert {v.device for v in variables.values()} == {d.name for d in sess.list_devices()}


def test_every_mismatch_is_reported_together_and_nothing_changes(sess):
    variables = [
        tk.Variable(np.zeros(6, np.float32), name="hidden1/bias"),
        tk.Variable(np.zeros((4, 9), np.float32), name="hidden1/kernel"),
        tk.Variable(np.zeros(6, np.float64), name="hidden2/bias"),
        tk.Variable(np.zeros(3, np.float32), name="logit/bias"),
    ]
    with pytest.raises(tk.MismatchError) as caught:
        tk.Saver().restore(sess, case("pair-mlp-objects").path)
    found = [(each.kind, each.name) for each in caught.value.mismatches]
    assert found == [
        ("shape", "hidden1/kernel"),
        ("dtype", "hidden2/bias"),
        ("missing", "logit/bias"),
    ]
    assert isinstance(caught.value, KeyError)
    for fact in ("(6, 6)", "(4, 9)", "float64", "nearest: 'logits/bias'", "'global_step'"):
        assert fact in str(caught.value)
    assert not any(value.any() for value in sess.run(variables))


@pytest.mark.usefixtures("staging")
def test_damaged_data_changes_no_variable(sess, tmp_path):
    source = NAMES.copied_to(tmp_path / "source")
    data = source.folder / "model.ckpt.data-00000-of-00001"
    flip_bit(data, 8 * data.stat().st_size - 1)
    variables = mlp_variables()
    with pytest.raises(tk.CorruptCheckpointError):
        tk.Saver().restore(sess, source.path)
    assert not any(value.any() for value in sess.run(variables).values())


def test_a_failure_while_assigning_lists_what_changed(sess, monkeypatch):
    first, second = list(mlp_variables().values())[:2]
    assign = Buffer.assign
    monkeypatch.setattr(
        Buffer, "assign", lambda s, v: assign(s, v) if s.device == first.device else 1 / 0
    )
    with pytest.raises(tk.InterruptedRestoreError) as caught:
        tk.Saver([first, second]).restore(sess, NAMES.path)
    assert caught.value.changed == (first.name,)


def test_an_ambiguous_name_is_refused_and_a_key_or_path_settles_it(sess):
    source = case("tf2-tied-cycle-unnamed")
    gain = tk.Variable(np.zeros(3, np.float32))
    with pytest.raises(tk.MismatchError, match=r"'Variable' is ambiguous.*encoder/gain"):
        tk.Saver().restore(sess, source.path)
    for name in (f"model/encoder/gain{AT}", "model/decoder/gain"):
        tk.Saver({name: gain}).restore(sess, source.path)
        answer = source.expected["tensors"][name.removesuffix(AT) + AT]
        assert digest(gain.numpy()) == answer["sha256"]


def test_strings_and_variables_outside_any_session(tmp_path):
    tk.save(tmp_path, {"words": np.array([b"a\0", b"bc"], object)})
    words = tk.Variable(["", ""], name="words:0")
    tk.Saver([words]).restore(None, tmp_path)
    assert words.numpy().tolist() == [b"a\0", b"bc"]


def test_wrong_variable_lists_are_refused(sess):
    with pytest.raises(tk.InvalidArgumentError, match="no variables"):
        tk.Saver().restore(sess, NAMES.path)
    one, other = tk.Variable(0, name="w"), tk.Variable(0, name="w")
    for var_list in ([one, other], {"a": one, "b": one}, [], [np.ones(1)], one):
        with pytest.raises(tk.InvalidArgumentError):
            tk.Saver(var_list)
    with tk.Session() as elsewhere, pytest.raises(tk.InvalidArgumentError, match="this session"):
        tk.Saver([one]).restore(elsewhere, NAMES.path)
    for path in (None, "absent"):
        with pytest.raises(ValueError, match=str(path)):
            tk.Saver([one]).restore(sess, path)
