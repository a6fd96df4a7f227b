import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep import dtypes
from tests.support import GRAPH, assert_same, case, flip_bit, snapshot

ONE = np.ones(3, np.float32)


def saved(folder, **trees):
    for name, tree in trees.items():
        tk.save(folder / name, tree)
    return [folder / name for name in trees]


@pytest.mark.parametrize("weights", [None, [1, 2, 5]])
@pytest.mark.usefixtures("small_blocks")
def test_the_mean_is_rounded_once(tmp_path, weights):
    random = np.random.default_rng(0)
    kinds = ["bfloat16", "float16", "float32", "float64", "complex64"]
    paths = [tmp_path / name for name in ("a.ckpt", "b", "c.ckpt")]
    trees = [
        {k: random.normal(size=(9, 31)).astype(dtypes.numpy_dtype(k)) for k in kinds} for _ in paths
    ]
    for path, tree in zip(paths, trees, strict=True):
        tk.save(path, tree)
    tk.average(paths, tmp_path / "mean", weights=weights)
    for kind, found in tk.load(tmp_path / "mean").items():
        stack = [tree[kind].astype(complex if "complex" in kind else float) for tree in trees]
        expected = np.average(stack, 0, weights).astype(found.dtype)
        assert found.dtype.name == kind
        if kind == "float64":
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-15)
        else:
            assert_same(found, expected)


def test_equal_values_stay_as_they_are(tmp_path):
    tree = {
        "half": np.array([65504, -np.inf, -0.0], np.float16),
        "double": np.array([1.7e308, 0.1, 1 / 3]),
        "complex": np.array([complex(np.inf, 1)]),
        "scalar": np.array(0.1, np.float32),
        "empty": np.zeros((0, 2), np.float32),
    }
    tk.average(saved(tmp_path, a=tree, b=tree, c=tree), tmp_path / "mean", weights=[0.1, 3, 7])
    assert_same(tk.load(tmp_path / "mean"), tree)


@pytest.mark.parametrize(
    ("names", "steps", "newest"),
    [("xyz", (5, 9, 7), 1), (("c10", "c8", "c9"), (), 0), ("xyz", (), 2)],
)
def test_the_rest_comes_from_the_newest(tmp_path, names, steps, newest):
    trees = [
        {"w": n * ONE, "ids": np.full(2, n), "note": f"run {n}", "text": np.array([str(n)])}
        | {"t-keys": np.full(3, n), "t-values": n * ONE}
        | ({"global_step": np.int64(steps[n])} if steps else {})
        for n in range(3)
    ]
    paths = saved(tmp_path, **dict(zip(names, trees, strict=True)))
    report = tk.average(paths, tmp_path / "mean")
    assert (report.newest, report.averaged) == (str(paths[newest]), ("w",))
    assert_same(tk.load(tmp_path / "mean"), {**trees[newest], "w": ONE})


def test_the_last_of_a_tensorflow_run(tmp_path):
    run = case("tf1-steps-directory").path
    paths = tk.get_checkpoint_state(run).all_model_checkpoint_paths[-2:]
    report = tk.average(run, tmp_path / "mean.ckpt", last=2)
    assert (list(report.sources), report.newest) == (paths, tk.latest_checkpoint(run))
    old, new, mean = map(tk.load, [*paths, report.target])
    for key in report.averaged:
        assert_same(mean[key], np.array((old[key].astype(float) + new[key]) / 2, np.float32))
    files = [f"{path}{end}" for path in paths for end in (".data-00000-of-00001", ".index")]
    assert tk.average(files, tmp_path / "globbed", weights=[1, 1]).sources == report.sources
    with pytest.raises(tk.InvalidArgumentError, match="not a last 50"):
        tk.average(run, tmp_path / "more", last=50)


def test_the_last_of_a_managers_run(tmp_path):
    with tk.CheckpointManager(tmp_path / "run", tk.StepBasedCheckpoints(steps=1)) as manager:
        for step in (8, 9, 10):
            manager.save(step, {"w": step * ONE})
    tk.average(tmp_path / "run", tmp_path / "mean", last=2, weights=[3, 1])
    assert_same(tk.load(tmp_path / "mean"), {"w": 9.25 * ONE})


def test_the_graph_is_kept_byte_for_byte(tmp_path):
    source = case("tf2-tables-iterator").path
    assert GRAPH in tk.average([source, source], tmp_path / "mean.ckpt").copied
    assert_same(tk.load(tmp_path / "mean.ckpt"), tk.load(source))


def test_nan_warns_unless_its_weight_is_zero(tmp_path):
    paths = saved(tmp_path, a={"w": ONE}, b={"w": np.nan * ONE})
    with pytest.warns(tk.CheckpointWarning, match="NaN in 'w'"):
        tk.average(paths, tmp_path / "nan")
    tk.average(paths, tmp_path / "mean", weights=[1, 0])
    assert_same(tk.load(tmp_path / "mean"), {"w": ONE})


@pytest.mark.usefixtures("small_blocks")
def test_refusals_write_nothing(tmp_path):
    large = {"w": np.ones(100, np.float32)}
    a, b, c, d = saved(
        tmp_path,
        a={"w": ONE, "x": ONE, "y": ONE},
        b={"w": ONE[:1], "x": ONE.astype(float), "z": ONE},
        **{"c.ckpt": large, "d.ckpt": large},
    )
    flip_bit(tmp_path / "c.ckpt.data-00000-of-00001", 0)
    before = snapshot(tmp_path)
    with pytest.raises(tk.MismatchError) as caught:
        tk.average([a, b], tmp_path / "mean")
    found = {each.name: each.kind for each in caught.value.mismatches}
    assert found == {"w": "shape", "x": "dtype", "y": "missing", "z": "missing"}
    with pytest.raises(tk.CorruptCheckpointError):
        tk.average([c, d], tmp_path / "mean")
    for weights in ([1], [0, 0], [-1, 2], [1, np.nan], ["x", 1]):
        with pytest.raises(tk.InvalidArgumentError, match="weight"):
            tk.average([a, a], tmp_path / "mean", weights=weights)
    for sources, last in [([a], None), ([], None), ([a, b], 1), (a, 0), (5, None)]:
        with pytest.raises(tk.InvalidArgumentError):
            tk.average(sources, tmp_path / "mean", last=last)
    with pytest.raises(tk.CheckpointNotFoundError, match="training run"):
        tk.average(a, tmp_path / "mean", last=1)
    assert snapshot(tmp_path) == before


def test_a_weight_with_a_counters_name_is_averaged(tmp_path):
    for value in (1, 3):
        number = np.float32(value)
        tk.save(tmp_path / str(value), {"model": {"step": number}, "step": number})
    tk.average([tmp_path / "1", tmp_path / "3"], tmp_path / "mean")
    assert tk.load(tmp_path / "mean") == {"model": {"step": 2}, "step": 3}
