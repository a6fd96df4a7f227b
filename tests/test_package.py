import pickle
import re
import tomllib
from collections import Counter

import pytest

import tensorkeep as tk
from tensorkeep.text import install_hint
from tests.manual import PAGES, run_examples
from tests.support import ROOT, run_python

HEAVY = {"tensorflow", "torch", "jax", "keras", "tensorstore", "ml_dtypes", "rich"}


def modules_after(code, **options):
    result = run_python(
        "-c", f"import sys, tensorkeep as tk; {code}; print(*sys.modules)", **options
    )
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


def test_heavy_modules_load_only_when_needed(tmp_path):
    assert not modules_after("pass") & {*HEAVY, "numpy"}
    work = f"tk.convert({str(ROOT / 'examples/mlp')!r}, 'a', keys='names'); tk.load('a')"
    listing = f"tk.open({str(ROOT / 'tests/data/tf-narrow-dtypes')!r}).tensors"
    assert not modules_after(f"{work}; {listing}", cwd=tmp_path) & HEAVY


@pytest.mark.parametrize("name", tk.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(tk, name).__doc__
    page = "usage" if name.endswith("Error") or name == "Mismatch" else "api"
    assert re.search(rf"`{name}\b", (ROOT / f"docs/{page}.md").read_text("utf-8"))


@pytest.mark.parametrize("name", [name for name in tk.__all__ if name.endswith("Error")])
def test_errors_share_a_base_stay_text_and_cross_processes(name):
    error = pickle.loads(pickle.dumps(getattr(tk, name)("a\x1b[2J", path="p")))
    assert isinstance(error, tk.CheckpointError)
    assert (str(error), error.path) == ("a\\x1b[2J", "p")


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```", "", (ROOT / page).read_text("utf-8"))
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.slow
def test_the_examples_of_a_page_run(page, tmp_path):
    run_examples(page, tmp_path, ["python"])


def test_no_module_keeps_a_block_size_that_small_blocks_cannot_change():
    copied = re.compile(
        r"import [^\n]*\bBLOCK_BYTES|^\w+ = [^\n]*regions\.BLOCK_BYTES", re.MULTILINE
    )
    assert not [p for p in ROOT.glob("tensorkeep/**/*.py") if copied.search(p.read_text("utf-8"))]


def test_pickles_of_the_first_release_load(tmp_path):
    found = pickle.loads((ROOT / "tests/data/released.pickle").read_bytes())
    module = found["module"]
    assert (type(module), found["checkpoint"].m) == (tk.Module, module)
    assert module.get_slot(module.w, "s").numpy().tolist() == [1, 1, 1]
    tk.Saver([module.w, found["parts"]]).save(None, tmp_path / "a", write_state=False)
    stored = {key: values.tolist() for key, values in tk.load(tmp_path / "a").items()}
    assert stored == {"p": [0, 1, 2, 3], "w": [0, 1, 2]}
    assert found["mapping"].ambiguous == {"a": ["k1", "k2"]}
    assert found["equal"] == [
        tk.SessionConfig(device_count={"CPU": 2}),
        tk.StepBasedCheckpoints(5),
        tk.TimeBasedSummaries(3),
        tk.Rename("a", "b"),
        tk.ClusterConfig({"ps": ["localhost:1"]}),
        tk.TensorInfo("int8", (2,)),
    ]


def test_only_the_documented_packages_export_names():
    files = ROOT.glob("tensorkeep/*/**/__init__.py")
    exporting = {
        p.parent.name for p in files if "__all__: list[str] = []" not in p.read_text("utf-8")
    }
    assert exporting == {"config", "formats", "graph_mapping", "runtime", "storage"}


def test_each_install_hint_names_an_extra_that_has_the_package():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for extra in extras.keys() - {"onnx", "test", "interop", "bench", "lint"}:
        package = extras[extra][0].partition(">")[0]
        assert f"pip install 'tensorkeep[{extra}]'" in install_hint(package)


def test_no_class_name_is_used_twice():
    sources = (path.read_text("utf-8") for path in ROOT.glob("tensorkeep/**/*.py"))
    names = Counter(name for text in sources for name in re.findall(r"(?m)^class _?(\w+)", text))
    assert not [name for name, count in names.items() if count > 1]
