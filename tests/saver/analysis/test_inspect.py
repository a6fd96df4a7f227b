import json
import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tensorkeep as tk
from tensorkeep import dtypes
from tensorkeep.saver.analysis.excerpt import excerpt
from tensorkeep.saver.analysis.outline import folded, outline
from tests.formats.conformance import partly_written
from tests.support import AT, GRAPH, case, corpus_cases, flip_bit, random_tensor

ONE = np.ones(2, np.float32)


def assert_agrees_with_numpy(stats, array):
    with np.errstate(all="ignore"):
        wide = array.astype(complex if array.dtype.kind == "c" else float)
        nan = np.isnan(wide)
        wide = np.abs(wide) if array.dtype.kind == "c" else wide
    finite = wide[np.isfinite(wide) & ~nan]
    counts = (np.sum(wide == 0), np.sum(nan), np.sum(np.isinf(wide) & ~nan))
    assert (stats.zeros, stats.nan, stats.inf) == counts
    if not finite.size:
        assert (stats.min, stats.max, stats.mean, stats.std, stats.histogram) == (None,) * 5
        return
    exact = array if array.dtype.kind in "iu" else finite
    assert (stats.min, stats.max) == (exact.min().item(), exact.max().item())
    scale = float(np.abs(finite).max()) or 1  # NumPy's own sums would overflow.
    assert stats.mean / scale == pytest.approx((finite / scale).mean(), abs=1e-12)
    assert stats.std / scale == pytest.approx((finite / scale).std(), abs=1e-12)
    assert sum(stats.histogram.counts) == finite.size


@pytest.mark.parametrize("name", ["m", "m.npz"])
@pytest.mark.usefixtures("small_blocks")
def test_statistics_agree_with_numpy_for_every_dtype(tmp_path, name):
    known = dtypes.ITEM_SIZES if name == "m" else dtypes.NUMPY
    tensors = {dtype: random_tensor(dtype, (7, 41)) for dtype in known}
    tensors |= {
        "empty": np.zeros((0, 3), np.float32),
        "scalar": np.array(2.5, np.float16),
        "all_nan": np.full(5, np.nan),
        "mixed": np.array([np.nan, 1, -np.inf, 0, -0.0, np.inf, 3], np.float32),
        "far_from_zero": 1e9 + np.arange(100.0),
        "extremes": np.array([-1.7e308, 1.7e308, 5e-324]),
        "tiny": np.array([5e-324, 0, 1e-323]),
    }
    tk.save(tmp_path / name, tensors)
    report = tk.inspect(tmp_path / name, histograms=True)
    for key, array in tensors.items():
        if key != "tiny":
            assert_agrees_with_numpy(report.tensors[key].stats, array)
    assert report.tensors["tiny"].stats.mean == 5e-324
    assert report.tensors["far_from_zero"].stats.std == pytest.approx(np.arange(100).std(), 1e-9)
    assert {"all_nan", "mixed"} <= set(report.not_finite) - {"empty", "int8"}
    json.dumps(report.to_json(), allow_nan=False)


@partly_written
@pytest.mark.parametrize("sample", corpus_cases("made", "public"))
def test_statistics_of_the_corpus(sample):
    report = tk.inspect(sample.path, histograms=True, exclude="re:[1-9][0-9]{2}")
    with tk.open(sample.path) as checkpoint:
        for key, tensor in report.tensors.items():
            if tensor.info.itemsize is None:
                assert tensor.stats is None
            else:
                assert_agrees_with_numpy(tensor.stats, checkpoint.read(key))


@pytest.mark.usefixtures("small_blocks")
def test_a_histogram_is_exact_although_later_blocks_widen_it(tmp_path):
    values = np.random.default_rng(0).normal(size=600) * np.geomspace(1e-6, 1e3, 600)
    values[:30] = 0
    tk.save(tmp_path, {"w": values})
    found = tk.inspect(tmp_path, histograms=True).tensors["w"].stats.histogram
    edges = found.start + found.width * np.arange(len(found.counts) + 1)
    assert found.counts == tuple(np.histogram(values, edges)[0])
    assert 24 <= len(found.counts) <= 48
    assert Fraction(found.start) % Fraction(found.width) == 0


def test_damage_spares_the_other_statistics(tmp_path):
    tk.save(tmp_path / "m.ckpt", {"a": ONE, "b": 2 * ONE})
    flip_bit(tmp_path / "m.ckpt.data-00000-of-00001", 3)
    report = tk.inspect(tmp_path / "m.ckpt", stats=True)
    assert (report.tensors["a"].stats, report.tensors["b"].stats.mean) == (None, 2)
    assert [each.keys for each in report.damage] == [("a",)]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("pair-mlp-names", (6, 14, 1)),
        ("pair-mlp-objects", (6, 14, 3)),
        ("keras2-full-model", (8, 13, 0)),
        ("keras3-zip", (8, 14, 0)),
        ("orbax-manager", (2, 3, 0)),
        ("torch-training-checkpoint", (7, 12, 0)),
        ("tf2-tables-iterator", (1, 0, 9)),
    ],
)
def test_weights_are_told_from_optimizer_state(name, counts):
    report = tk.inspect(case(name).path)
    assert tuple(report.totals(r)["tensors"] for r in ("weights", "optimizer", "other")) == counts


def test_roles_by_the_usual_names(tmp_path):
    expected = {
        "weights": "w vae/0/mu/kernel opt.decoder.w net.3.ema.conv.w vq/ema_size state/w",
        "optimizer": "w/Adam optimizer_states/0/state/0/exp_avg state/1/momentum_buffer "
        "tx/0/count tx/0/mu/w tx/0/nu/w state/opt_state/0/trace/w g_optimizer/x",
        "averages": "w/ExponentialMovingAverage model_ema.w state/ema_params/w opt_state/1/ema/w",
        "other": "bn.num_batches_tracked rng_state",
    }
    roles = {key: role for role, keys in expected.items() for key in keys.split()}
    tk.save(tmp_path, {key: ONE.copy() for key in roles})
    report = tk.inspect(tmp_path)
    assert {key: tensor.role for key, tensor in report.tensors.items()} == roles
    assert (report.parameters, report.tensors["w/Adam"].slot_of) == (12, "w")


def test_ties_are_shown_and_counted_once():
    tensors = tk.inspect(case("tf2-tied-cycle-unnamed").path).tensors
    assert {key: set(t.tied_to) for key, t in tensors.items() if t.tied_to} == {
        f"model/decoder/table{AT}": {"model/extras/0", "model/encoder/inner/table"}
    }
    report = tk.inspect(case("torch-shared-views").path, include=["base", "tied"])
    assert (report.parameters, report.totals()["elements"]) == (48, 96)
    assert not any(t.tied_to for t in tk.inspect(case("pair-mlp-objects").path).tensors.values())


def test_a_second_name_on_one_object_is_a_tie_and_selects_its_tensor(tmp_path):
    model, layer = tk.Module(), tk.Module()
    with tk.Session():
        model.embedding, layer.w = tk.Variable(ONE), tk.Variable(ONE)
        model.output_weights, model.layers = model.embedding, [layer] * 100
        tk.save(path := tmp_path / "m.ckpt", {"model": model})
    (tensor,) = tk.inspect(path, include="model/output_weights").tensors.values()
    assert (tensor.path, tensor.tied_to) == ("model/embedding", ("model/output_weights",))
    assert len(tk.inspect(path).tensors[f"model/layers/0/w{AT}"].tied_to) == 99
    assert excerpt(path, "model/layers/99/w", (), limit=9).key == f"model/layers/0/w{AT}"


def test_a_frameworks_own_lists_are_paths_but_no_ties():
    path = case("tf2-keras3-objects").path
    kernel = tk.inspect(path).tensors[f"optimizer/_trainable_variables/0{AT}"]
    assert (kernel.tied_to, kernel.path) == ((), "model/_functional/_operations/1/_kernel")
    assert kernel.other_paths == tuple(
        f"{start}optimizer/_trainable_variables/0" for start in ("", "model/")
    )
    assert tk.inspect(path, include="optimizer").parameters == 0
    assert tk.inspect(path, exclude="optimizer").parameters == 26
    assert tk.inspect(path, exclude="model/optimizer").parameters == 26
    assert list(tk.inspect(path, include=kernel.other_paths[1]).tensors) == [kernel.key]


def test_a_graph_with_countless_paths_says_that_some_are_not_listed(tmp_path):
    with tk.Session():
        node = tk.Variable(ONE)
        for _ in range(60):
            node = tk.Checkpoint(left=node, right=node)
        tk.save(tmp_path / "m.ckpt", {"top": node})
    (tensor,) = tk.inspect(tmp_path / "m.ckpt", role="weights").tensors.values()
    assert (len(tensor.other_paths), tensor.has_more_paths) == (999, True)


@partly_written
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("pair-mlp-objects", "ckpt-1.*"),
        ("tf2-saved-model", "**/variables.*"),
        ("v1-sharded-partitioned", "run/*-of-*"),
        ("safetensors-sharded", "*.safetensors*"),
        ("keras3-zip", "*.keras"),
        ("zip-stable-baselines", "*.zip"),
        ("orbax-ocdbt-zarr3", "*/**/*"),
        ("dcp-mesh", "*/*"),
        ("onnx-external-data", "*"),
    ],
)
def test_the_stored_size_is_that_of_the_checkpoints_own_files(name, files):
    sample = case(name)
    found = (p for p in sample.folder.glob(files) if p.is_file() and p.name != "expected.json")
    stored = tk.inspect(sample.path).to_json()["stored_bytes"]
    assert stored == sum(path.stat().st_size for path in found) > 0


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_tied_keys_count_once_only_where_they_are_stored_once(tmp_path, name):
    folder = tmp_path / "out"
    tk.convert(case("torch-shared-views").path, folder / name)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    (folder / "m" if name == "m" else folder).joinpath("notes.txt").write_text("not of it")
    report = tk.inspect(folder / name, include=["base", "tied"])
    assert (report.stored_bytes, report.totals()["bytes"]) == (size, 192 if name == "m" else 384)
    assert tk.inspect(folder / name, include="tied").totals()["bytes"] == 192


def test_compression_is_given_as_the_reason_for_small_files(tmp_path):
    tk.save(tmp_path, {"w": np.zeros(1 << 18)}, compression="zstd")
    (note,) = tk.inspect(tmp_path).size_notes
    assert "2.0 MiB smaller than the tensors, which are compressed" in note


def test_filters_and_sorting():
    path = case("pair-mlp-objects").path
    report = tk.inspect(path, include="hidden*", exclude="hidden2", role="weights", sort="size")
    assert [t.name for t in report.tensors.values()] == ["hidden1/kernel", "hidden1/bias"]
    assert report.left_out == 21
    assert len(tk.inspect(case("torch-training-checkpoint").path, include="model/0").tensors) == 2
    for wrong in ({"include": "hiden1"}, {"include": "re:("}, {"role": "x"}, {"sort": "x"}):
        with pytest.raises(tk.InvalidArgumentError):
            tk.inspect(path, **wrong)


def test_only_blocks_that_are_alike_are_folded(tmp_path):
    tensors = {f"h.{n}.{leaf}": ONE for n in (0, 1, 2, 3, 10) for leaf in "wb"}
    tensors |= {"h.2.w": np.ones(3), **{f"{d}/{d}/{x}": ONE for d in ("d", "d_1") for x in "wb"}}
    tensors |= {"/".join("a" * 2000): ONE, "": ONE, "a.b": ONE}
    tk.save(tmp_path, {key: values.copy() for key, values in tensors.items()})
    root = outline(tk.inspect(tmp_path).tensors.values())
    assert [name for name, _ in folded(root.children)] == ["h", "d, d_1", "a", ""]
    assert [name for name, _ in folded(root.children[0].children)] == ["{0..1,3,10}", "2"]


@pytest.mark.parametrize("name", ["m", "m.ckpt"])
@pytest.mark.usefixtures("small_blocks")
@given(index=basic_indices((9, 4, 11)), limit=st.sampled_from([5, 1000]))
def test_an_excerpt_is_what_numpy_would_print(tmp_path, name, index, limit):
    values = np.arange(396, dtype=np.float32).reshape(9, 4, 11) + 1000
    if not any(tmp_path.iterdir()):
        tk.save(tmp_path / name, {"w": values})
    found = excerpt(tmp_path / name, "w", index, limit=limit)
    assert found.shape == values[index].shape
    shown = np.array2string(found.values, threshold=0 if found.abridged else math.inf)
    assert shown == np.array2string(np.asarray(values[index]), threshold=limit)


def test_a_notebook_gets_a_short_table_of_text(tmp_path):
    page = tk.open(case("pair-mlp-objects").path)._repr_html_()
    assert all(text in page for text in (GRAPH, "hidden1/kernel", "[6, 6]", "and 11 more"))
    tk.save(tmp_path, {"<img src=x>": ONE})
    with tk.open(tmp_path) as checkpoint:
        pass
    assert "&lt;img src=x&gt;" in checkpoint._repr_html_()


def test_large_tensors_stream(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 1 << 16)
    values = np.arange(1 << 21, dtype=np.float32).reshape(2048, -1)
    a, b = tmp_path / "a.ckpt", tmp_path / "b.ckpt"
    tk.save(a, {"w": values})
    tk.save(b, {"w": values + 2})
    tk.inspect(case("pair-mlp-names").path, histograms=True), tk.diff, tk.average
    tracemalloc.start()
    try:
        assert tk.inspect(a, histograms=True).tensors["w"].stats.max == values.size - 1
        tk.average([a, b], tmp_path / "mean.ckpt")
        assert tk.diff(a, tmp_path / "mean.ckpt").changed["w"].mean_abs == 1
        assert excerpt(a, "w", (), limit=10).values[-1, -1] == values.size - 1
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 4
    finally:
        tracemalloc.stop()
