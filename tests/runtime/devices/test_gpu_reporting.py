"""How pytest reports the GPU tests on a machine that cannot run them."""

import textwrap

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "TENSORKEEP_NO_SKIPS": "1"}
REFUSAL = "Tests were skipped, and TENSORKEEP_NO_SKIPS is set."
#: Makes it seem that a GPU was found, though by none of the frameworks that a test names.
PRETEND = "backends.gpu_backend = lambda: object()"


def run_tests(folder, source):
    header = "import pytest\nfrom tensorkeep.runtime.devices import backends\n"
    (folder / "test_it.py").write_text(header + textwrap.dedent(source))
    options = ["-p", "tests.conftest", "-p", "no:cacheprovider", "-c", ROOT / "pyproject.toml"]
    return run_python("-m", "pytest", *options, "test_it.py", cwd=folder, env=NO_GPU)


def test_they_are_collected_and_reported_without_importing_a_framework():
    script = """
        import sys, pytest
        status = pytest.main(["-p", "no:cacheprovider", "tests/runtime/devices/test_gpu.py"])
        assert not {"torch", "jax"} & set(sys.modules)
        sys.exit(status)
    """
    result = run_python("-c", textwrap.dedent(script), cwd=ROOT, env=NO_GPU)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "11 GPU tests were not run: no GPU\n" in result.stdout


@pytest.mark.parametrize(
    "source",
    [
        "def test_gpu(): pytest.skip('no GPU')",
        "pytest.skip('the whole module', allow_module_level=True)",
        f"{PRETEND}\n@pytest.mark.gpu\ndef test_a(): pytest.skip('another reason')",
    ],
)
def test_any_other_skip_still_fails_the_run(tmp_path, source):
    result = run_tests(tmp_path, source)
    assert (result.returncode, REFUSAL in result.stdout) == (1, True)
    assert "not run" not in result.stdout


def test_a_framework_that_cannot_use_the_gpu_is_named(tmp_path):
    source = f"""
        {PRETEND}
        @pytest.mark.gpu("absent_framework")
        def test_a(): raise AssertionError
        @pytest.mark.gpu
        def test_b(): pass
    """
    result = run_tests(tmp_path, source)
    assert (result.returncode, "1 passed" in result.stdout) == (0, True), result.stdout
    assert "1 GPU test was not run: no GPU that absent_framework can use" in result.stdout
