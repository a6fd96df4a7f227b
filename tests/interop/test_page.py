"""The page of `inspect --html`, in a real Chromium."""

import numpy as np
import pytest

import tensorkeep as tk
from tests.interop.browser import Browser
from tests.support import case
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
    """Opens a checkpoint's page, which must raise no error and ask for nothing else."""
    file = tmp_path / "page.html"

    def show(path):
        cli("inspect", path, "--html", file)
        chromium.open(file)
        return chromium

    yield show
    assert chromium.screenshot().startswith(b"\x89PNG")
    assert chromium.seen("Runtime.exceptionThrown") + chromium.seen("Log.entryAdded") == []
    requests = [each["request"]["url"] for each in chromium.seen("Network.requestWillBeSent")]
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]


def test_nan_is_flagged_and_tiles_have_the_area_of_their_bytes(page, tmp_path):
    sick = np.arange(1000.0)
    sick[:3] = np.nan
    tk.save(tmp_path / "m", {"well": np.arange(3000.0), "sick": sick})
    browser = page(tmp_path / "m")
    assert (browser.texts("#health"), browser.texts(".flag")) == (["1 tensor with NaN"], ["NaN"])
    assert browser.texts("#detail h2, #detail .bad") == ["sick", "3 (0.3%)"]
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
    assert sorted(browser.texts("#graph .again")) == ["0", "table"]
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
