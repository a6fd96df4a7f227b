"""The pages of `--html`, in a real Chromium."""

import numpy as np
import pytest
import tensorflow as tf
import torch

import tensorkeep as tk
from tests.interop.browser import Browser
from tests.support import AT, case, flip_bit
from tests.tools.commands import cli

RED_PIXELS = """{
  const canvas = document.querySelector("canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  new Uint32Array(data.buffer).filter((pixel) => pixel === 0xff2e22cf).length * 4 / data.length;
}"""


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def page(chromium, tmp_path):
    """Opens the page of a command, which must raise no error and ask for nothing else."""
    file = tmp_path / "page.html"

    def show(*arguments, command="inspect", status=0, width=1280):
        cli(command, *arguments, "--html", file, status=status)
        chromium.open(file, width)
        return chromium

    yield show
    assert chromium.screenshot().startswith(b"\x89PNG")
    assert chromium.seen("Runtime.exceptionThrown") + chromium.seen("Log.entryAdded") == []
    requests = [each["request"]["url"] for each in chromium.seen("Network.requestWillBeSent")]
    assert {url for url in requests if not url.startswith("data:")} == {file.as_uri()}


def test_nan_is_flagged_and_tiles_have_the_area_of_their_bytes(page, tmp_path):
    sick = np.arange(1000.0)
    sick[:3] = np.nan
    tk.save(tmp_path / "m", {"well": np.arange(3000.0), "sick": sick})
    browser = page(tmp_path / "m")
    assert (browser.texts("#health"), browser.texts(".flag")) == (["1 tensor with NaN"], ["NaN"])
    assert browser.texts("#detail h2, #detail .alarm") == ["sick", "3 (0.3%)"]
    assert browser.value(RED_PIXELS) == pytest.approx(0.25, abs=0.02)
    browser.click("canvas")
    assert browser.texts("#detail h2") == ["well"]
    assert "0 to 2999" in browser.texts("#detail dd")
    assert browser.value("document.querySelector('figure path').getAttribute('d')").count("M") == 47
    browser.click("#only-flagged")
    assert browser.texts(".label") == ["sick"]


def test_a_checkpoints_text_stays_text(page, tmp_path):
    attack = "</script><img src=x onerror=window.hit=1><script>window.hit=1</script><!--$data"
    path = tmp_path / "<img src=x>"
    tk.save(path, {attack: np.ones(2), "\x1b\udcff": np.ones(1)}, metadata={attack: attack})
    browser = page(path)
    assert browser.texts("#detail h2") == [attack]
    assert "\\x1b\\udcff" in browser.texts(".label")
    browser.click("#tab-notes")
    assert browser.texts("#notes dt, #notes dd") == [attack, attack]
    assert (browser.value("window.hit"), browser.texts("img")) == (None, [])
    assert browser.value("document.title") == str(path)


def test_the_object_graph_shows_ties_and_survives_a_cycle(page):
    browser = page(case("tf2-tied-cycle-unnamed").path)
    browser.click("#tab-graph")
    assert {"root", "model", "encoder", "table"} <= set(browser.texts("#graph text"))
    assert {"0= model/decoder/table", "table= model/decoder/table"} <= set(
        browser.texts("#graph text")
    )
    assert len(browser.texts("#graph .again")) == 4  # Two edges lead back to the model.
    browser.click("#graph g circle")
    assert browser.texts("#graph text") == ["root +3"]


def test_ten_thousand_tensors_make_a_small_document(page, tmp_path):
    layers = {f"layer_{n}": {f"w{m}": np.full(4, m) for m in range(100)} for n in range(100)}
    tk.save(tmp_path / "m", layers)
    browser = page(tmp_path / "m")
    browser.type("#search", "int64")
    assert browser.texts("#found")[0].startswith("10,000 of 10,000 tensors")
    assert browser.value("document.querySelectorAll('*').length") < 1000
    browser.type("#search", "LAYER_73/ w99")
    assert browser.texts(".label") == ["layer_73", "w99"]
    browser.click("canvas", 2)
    assert len(browser.texts("#trail button")) == 2


def test_a_checkpoint_with_no_tensors(page, tmp_path):
    tk.save(tmp_path / "m", {"epoch": 3})
    browser = page(tmp_path / "m")
    browser.click("#tab-graph")
    assert browser.texts("#found, #graph") == [
        "0 tensors, 0 B",
        "This checkpoint has no object graph.",
    ]


def facts(browser):
    return dict(zip(browser.texts("#detail dt"), browser.texts("#detail dd"), strict=True))


def title(browser):
    return browser.texts("#detail h2")[0]


def found(browser, text):
    browser.type("#search", text)
    return int(browser.texts("#found")[0].split()[0])


def test_keras_3_weights_hang_from_the_model_and_slots_name_their_optimizer(page):
    browser = page(case("tf2-keras3-objects").path)
    browser.click("#tab-graph")
    paths = browser.texts("#graph g > title")
    layers = "model/_functional/_operations"
    assert paths[:6] == ["root", "model", layers[:17], layers, f"{layers}/1", f"{layers}/1/_kernel"]
    assert not [path for path in paths if "variables" in path]
    assert found(browser, "_momentums/0") == 1
    assert facts(browser)["slot"] == f"momentum of {layers}/1/_kernel"
    assert facts(browser)["optimizer"] == "optimizer"


def test_the_graph_has_tables_iterators_and_each_optimizers_slots(page, tmp_path):
    browser = page(case("tf2-tables-iterator").path)
    browser.click("#tab-graph")
    wanted = {"iterator/ITERATOR_STATE", "vocab/table-keys", "vocab/table-values"}
    assert wanted <= set(browser.texts("#graph g > title"))

    w = tf.Variable([1.0])
    slow, fast = (tf.compat.v1.train.MomentumOptimizer(rate, 0.9) for rate in (0.1, 1))
    for optimizer in (slow, fast):
        optimizer.apply_gradients([(tf.ones(1), w)])
    browser = page(tf.train.Checkpoint(w=w, slow=slow, fast=fast).write(tmp_path / "two"))
    browser.click("#tab-graph")
    browser.click("#graph circle", nth=browser.texts("#graph text").index("w +2"))
    assert {"momentum of slow", "momentum of fast"} <= set(browser.texts("#graph text"))


def test_a_damaged_graph_is_called_damaged(page, tmp_path):
    sample = case("tf2-tables-iterator").copied_to(tmp_path / "copy")
    (file,) = sample.folder.glob("*.data-*")
    flip_bit(file, 8 * file.read_bytes().index(b"VARIABLE_VALUE\x12"))
    browser = page(sample.path, status=1)
    browser.click("#tab-graph")
    assert browser.texts("#graph")[0].startswith("The object graph is damaged")
    assert "graph is damaged" in browser.texts("#health")[0]


def test_every_path_to_a_shared_variable_or_layer_is_found(page, tmp_path):
    module, layer = tf.Module(), tf.Module()
    module.embedding, layer.w = tf.Variable([1.0]), tf.Variable([2.0])
    module.output_weights, module.encoder, module.decoder = module.embedding, layer, layer
    browser = page(tf.train.Checkpoint(model=module).write(tmp_path / "m"))
    assert found(browser, "output_weights") == 1
    assert browser.texts("#detail code") == [f"model/embedding{AT}"]
    assert facts(browser)["tied to"] == "model/output_weights"
    assert browser.texts(".label .faint")[0] == "= model/output_weights"
    assert found(browser, "model.decoder.w") == found(browser, "model/encoder/w") == 1


def test_the_size_on_disk_is_shown_and_explained(page, tmp_path):
    big = torch.ones(3 << 18)
    torch.save({"part": big[:900]}, tmp_path / "slice.pt")
    browser = page(tmp_path / "slice.pt")
    assert browser.texts("#summary")[0].endswith("3.5 KiB of values · 3.0 MiB on disk")
    assert "3.0 MiB on disk belong to no key" in browser.texts("#remarks")[0]
    torch.save({"a": big, "b": big, "c": big}, tmp_path / "tied.pt")
    browser = page(tmp_path / "tied.pt")
    assert browser.texts("#summary")[0].endswith("3.0 MiB of values · 3.0 MiB on disk")
    assert browser.texts(".bytes") == ["3.0 MiB", "shared", "shared"]


@pytest.mark.parametrize("is_zip", [True, False])
def test_views_of_one_storage_count_for_the_elements_that_they_cover(tmp_path, is_zip):
    big = torch.ones(100, 10)
    views = {"w": big[:60], "turned": big[:60].T, "overlap": big[50:70], "column": big[80:, 0]}
    views["expanded"] = torch.ones(1).expand(500)
    torch.save(views, tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    report = tk.inspect(tmp_path / "m.pt")
    assert report.totals()["bytes"] == 4 * (700 + 20 + 1)
    assert report.stored_bytes == (tmp_path / "m.pt").stat().st_size
    assert report.size_notes[1].startswith("1.1 KiB on disk belong to no key")


def test_counts_order_and_digits(page, tmp_path):
    near_one = np.array([1 - 1e-5, 1, 1, 1, 1 + 1e-5])
    both = np.array([np.nan, np.inf])
    tk.save(
        tmp_path / "m",
        {"a": {"x": np.ones(9), "near": near_one}, "b": {"y": np.ones(7), "z": both}},
    )
    browser = page(tmp_path / "m")
    assert browser.texts("#health") == ["1 tensor with NaN · 1 tensor with infinity"]
    browser.click("#by-size")
    assert browser.texts(".label") == ["a/x", "b/y", "a/near", "b/z"]
    assert [found(browser, word) for word in ("inf", "infinity", "NaN", "near")] == [1] * 4
    assert facts(browser)["range"] == "0.99999 to 1.00001"
    assert browser.texts("figure p") == ["tallest bar: 3 values"]
    assert [line.split(": ")[1] for line in browser.texts("details .lines div")] == ["1", "3", "1"]
    low, high = map(float, browser.texts("figcaption span"))
    assert 1 - 2e-5 < low <= near_one[0] < near_one[-1] <= high < 1 + 2e-5


@pytest.mark.parametrize("command", ["inspect", "diff"])
def test_names_and_details_are_in_view_on_a_phone(page, tmp_path, command):
    deep = "/".join(f"level_{n}" for n in range(8))
    tensors = {f"{deep[:end]}/w{n}": np.ones((2,) * 6) for end in range(7, 64, 8) for n in range(4)}
    tk.save(tmp_path / "m", tensors)
    browser = page(*[tmp_path / "m"] * (1 + (command == "diff")), command=command, width=390)
    browser.click(".row", nth=1)
    for key in ("End", "Home", "PageDown"):
        browser.press(key)
        (row,), (detail,) = browser.boxes(".row[aria-selected=true]"), browser.boxes("#detail")
        assert 0 <= row["top"] < row["bottom"] <= detail["top"] < detail["bottom"] <= 760
        assert min(box["width"] for box in browser.boxes(".row .label")) > 120
    assert browser.value("document.documentElement.scrollWidth") <= 390


def test_every_view_works_by_keyboard(page):
    browser = page(case("pair-mlp-objects").path)
    browser.click("#search")
    browser.press("Tab", "Tab", "Tab", "End")
    assert title(browser) == "step"
    browser.press("Home")
    assert title(browser) == "_CHECKPOINTABLE_OBJECT_GRAPH"
    browser.press("ArrowDown", "ArrowRight")
    assert title(browser) == "model / layer_with_weights-0"
    browser.press("ArrowLeft", "ArrowLeft")
    assert title(browser) == "model"

    browser.press("Tab", "Tab", "Tab", "Tab", "Home", "ArrowRight")
    assert (browser.value("document.activeElement.tagName"), title(browser)) == ("CANVAS", "model")
    browser.press("Enter", "End")
    assert browser.texts("#trail button") == ["all", "model"]
    assert title(browser) == "model / layer_with_weights-2"
    browser.press("Escape")
    assert (browser.texts("#trail button"), title(browser)) == ([], "model")

    browser.click("#tab-graph")
    browser.press("Tab", "Tab", "Home", "ArrowRight", "ArrowRight", "ArrowRight")
    assert title(browser) == "model/layer_with_weights-0/kernel"
    browser.press("ArrowLeft", "ArrowLeft")
    assert browser.texts("#graph [aria-selected=true] text") == ["layer_with_weights-0 +2hidden1"]


def test_a_search_selects_its_hits_however_they_are_written(page, tmp_path):
    shapes = {"dense/kernel": (32, 32), "dense_1/kernel": (32, 4), "dense_1/bias": (4,)}
    tk.save(tmp_path / "m.ckpt", {key: np.ones(shape) for key, shape in shapes.items()})
    browser = page(tmp_path / "m.ckpt")
    counts = {"dense_1/kernel:0": 1, "[32,32]": 1, "(32, 32)": 1, "32x4": 1, "(4,)": 1, "*": 3}
    counts |= {"'dense_1.bias'": 1, "dense*kernel": 2, "[32, 4] kernel": 1, "(": 0, "[2]": 0}
    assert {text: found(browser, text) for text in counts} == counts
    assert title(browser) == "No tensor matches"
    browser.type("#search", "kernel")
    titles = [browser.press("Enter") or title(browser) for _ in range(3)]
    assert titles == ["dense/kernel", "dense_1/kernel", "dense/kernel"]
    assert browser.texts("#detail dt")[0] == "key"
    browser.click(".copyable button")
    assert browser.value("getSelection().toString()") == "dense/kernel"


@pytest.mark.parametrize("way", ["back", "reload"])
def test_the_controls_and_the_list_agree_after_back(page, tmp_path, way):
    tk.save(tmp_path / "m", {"aw": np.ones(1), "bw": np.ones(5), "c": np.ones(9)})
    browser = page(tmp_path / "m")
    browser.click("#by-size")
    browser.type("#search", "[1]")
    if way == "back":
        browser.go("Page.navigate", url="data:text/html,elsewhere")
    browser.go("Runtime.evaluate", expression="history.back()" if way == "back" else "history.go()")
    assert browser.value("[search.value, document.getElementById('by-size').checked]") == [
        "[1]",
        True,
    ]
    assert (browser.texts(".label"), title(browser)) == (["aw"], "aw")


def blocks(names, seed, **more):
    random = np.random.default_rng(seed)
    shapes = {names[0]: (4, 8), names[1]: (8,), names[2]: (8, 4), names[3]: (4,)}
    every = {key.format(n): shape for n in range(100) for key, shape in shapes.items()} | more
    return {key: random.normal(size=shape).astype("f") for key, shape in every.items()}


def test_a_mapping_of_400_keys_is_folded_with_the_open_ones_first(page, tmp_path):
    old = ["block_{}/up/kernel", "block_{}/up/bias", "block_{}/down/kernel", "block_{}/down/bias"]
    new = ["h.{}.up.weight", "h.{}.up.bias", "h.{}.down.weight", "h.{}.down.bias"]
    source, template = tmp_path / "old.ckpt", tmp_path / "new.safetensors"
    tk.save(source, blocks(old, 0, **{"spare/gamma": (7,)}))
    turned = {k: v.T.copy() for k, v in blocks(new, 1, **{"zoo.weight": (3, 5)}).items()}
    tk.save(template, turned)
    browser = page(source, "--like", template, command="map", status=1)
    assert browser.texts("#legend > span") == ["open 1", "unused 1", "matched 400"]
    assert browser.texts("#right .label") == ["zoo.weight", "h"]
    assert browser.texts("#left .label bdi") == ["spare/gamma", "block_{0..99}"]
    assert "has no source" in facts(browser)["problem"]

    browser.type("#search", "h.73.down.weight")
    assert facts(browser)["value"] == "transpose('block_73/down/kernel', [1, 0])"
    assert browser.value("document.querySelector('#left .linked').title") == "block_73/down/kernel"
    assert "h.0.down.weight ← block_0/down/kernel (transpose)" in facts(browser)["in its repeats"]
    browser.click("#left .linked")
    assert browser.value("document.querySelector('#right .linked').title") == "h.73.down.weight"


def test_enter_goes_through_folded_blocks_and_offered_rules_can_share_a_file(page, tmp_path):
    def heads(*names):
        return {f"{n}/{name}/kernel": np.full((7, 3), n, "f") for n in range(3) for name in names}

    source, template = tmp_path / "old.ckpt", tmp_path / "new.ckpt"
    tk.save(source, heads("aux", "task"))
    tk.save(template, heads("colour", "size"))
    browser = page(source, "--like", template, command="map", status=1)
    assert browser.texts("#legend > span") == ["open 6"]
    browser.type("#search", "colour")
    titles = [browser.press("Enter") or title(browser) for _ in range(3)]
    assert titles == [f"{n}/colour/kernel" for n in range(3)]
    rules = browser.texts("#detail code")[1:2]
    browser.type("#search", "size")
    rules += browser.texts("#detail code")[2:3]
    (tmp_path / "rules.toml").write_text("".join(rules))
    assert not tk.infer_mapping(source, template, rules=tmp_path / "rules.toml").open

    browser = page(source, template, command="diff", status=1)
    assert browser.texts("#legend > span") == ["undecided 6"]


def test_the_parts_of_a_changed_fused_tensor_are_not_all_called_changed(page, tmp_path):
    parts = {f"{name}_proj.weight": np.full((4, 6), n, "f") for n, name in enumerate("qkv")}
    fused = np.concatenate(list(parts.values()))
    fused[5] += 1
    tk.save(tmp_path / "a.pt", parts)
    tk.save(tmp_path / "b.pt", {"qkv_proj.weight": fused})
    browser = page(tmp_path / "a.pt", tmp_path / "b.pt", command="diff", status=1)
    assert browser.texts(".row .flag") == [*["part of changed"] * 3, "changed"]


def test_a_diff_shows_the_block_that_changed_apart_from_the_others(page, tmp_path):
    attack = "</script><img src=x>"
    before = blocks(["h.{}.a", "h.{}.b", "h.{}.c", "h.{}.d"], 0, gone=(2,), wider=(2,))
    after = {**before, "h.57.c": before["h.57.c"] + 2, "wider": np.ones(3, "f"), attack: np.ones(1)}
    del after["gone"]
    tk.save(tmp_path / "a", {**before, "epoch": 1})
    tk.save(tmp_path / "b", {**after, "epoch": 2})
    browser = page(tmp_path / "a", tmp_path / "b", command="diff", status=1)
    legend = ["reshaped 1", "changed 2", "added 1", "removed 1", "identical 399"]
    assert browser.texts("#legend > span") == legend
    rows = ["wider", "h", "57", "c", "a", "b", "d", "{0..56,58..99}", "epoch", attack]
    assert (browser.texts("#right .label bdi"), browser.texts("img")) == (rows, [])
    browser.click("#right .row", nth=3)
    assert facts(browser)["differ"] == "32 of 32 elements"
    browser.click("#fold")
    assert browser.texts("#right .label bdi")[:3] == ["wider", "h", "57"]
    assert browser.value("document.querySelector('#right .rows').offsetHeight") > 100 * 24
