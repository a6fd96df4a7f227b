import numpy as np
import pytest

import tensorkeep as tk
from tests.support import assert_same

CPU = "/job:localhost/replica:0/task:0/device:CPU:"
TWO = tk.SessionConfig(device_count={"CPU": 2, "GPU": 0})


@pytest.mark.parametrize(
    ("device", "index"),
    [
        (None, 0),
        ("", 0),
        ("cpu", 0),
        ("/CPU:1", 1),
        ("/device:cpu:*", 0),
        ("cpu:1/task:0", 1),
        (CPU + "1", 1),
    ],
)
def test_a_variable_lands_on_the_device_that_it_asks_for(device, index):
    with tk.Session(config=TWO) as sess:
        assert [each.name for each in sess.list_devices()] == [CPU + "0", CPU + "1"]
        assert tk.Variable(0, device=device).device == f"{CPU}{index}"


@pytest.mark.parametrize(
    "device",
    [
        "/cpu:2",
        "/gpu:0",
        "/job:ps",
        "/cpu:-1",
        "/foo:0",
        "/device:CPU",
        "/cpu:0/cpu:1",
        "/task:*",
        "/job:",
        1,
    ],
)
def test_an_absent_or_malformed_device_is_refused(device):
    with tk.Session(config=TWO) as sess:
        with pytest.raises(tk.InvalidArgumentError, match="device"):
            tk.Variable(0, device=device)
        assert sess.list_variables() == []


@pytest.mark.parametrize(
    "count", [{"CPU": 0}, {"cpu": 2}, {"CPU": 1.5}, {"GPU": -1}, {"CPU": True}, 2]
)
def test_a_wrong_device_count_is_refused(count):
    with pytest.raises(tk.InvalidArgumentError, match="device_count"):
        tk.SessionConfig(device_count=count)


def test_sessions_share_nothing():
    with tk.Session(config=TWO) as outer:
        first = tk.Variable(1)
        with tk.Session() as inner:
            second = tk.Variable(2)
            with pytest.raises(tk.InvalidArgumentError, match="not a variable of this session"):
                inner.run(first)
        third = tk.Variable(3, device="/cpu:1")
        assert outer.list_variables() == [first, third]
        assert [first.name, second.name, third.name] == ["Variable", "Variable", "Variable_1"]
    with pytest.raises(tk.FailedPreconditionError):
        outer.run(first)
    assert first.numpy() == 1


def test_values_are_copied_in_and_out():
    initial = np.zeros(2, ">f4")
    with tk.Session() as sess:
        w = tk.Variable(initial)
        initial[:] = 1
        sess.run(w)[:] = 2
        assert_same(sess.run({"a": (w,)}), {"a": (np.zeros(2, np.float32),)})


def test_python_values_take_tensorflows_dtypes():
    values = [1.5, [1], 2**40, True, "a", np.float64(1)]
    found = [tk.Variable(value).dtype.name for value in values]
    assert found == ["float32", "int32", "int64", "bool", "object", "float64"]
    assert tk.Variable(1, dtype="bfloat16").dtype.name == "bfloat16"


def test_assign_never_changes_dtype_shape_or_meaning():
    w = tk.Variable([1, 2], dtype=np.int8)
    w.assign([3, 4])
    for wrong in ([1, 2, 3], [1.5, 2], [300, 0], np.ones(2, np.int32), ["a", "b"], None):
        with pytest.raises(tk.InvalidArgumentError):
            w.assign(wrong)
    assert_same(w.numpy(), np.array([3, 4], np.int8))
    step = tk.Variable(0)
    step.assign(np.int64(5))
    assert_same(step.numpy(), np.array(5, np.int32))
    with pytest.raises(tk.InvalidArgumentError, match="does not fit"):
        tk.Variable(1e300)
