"""No damage crashes or hangs a reader, raises another's error, or gets past a checksum."""

import json

import pytest

from tests.formats.fuzzing import CHECKSUMMED, SAMPLES
from tests.support import run_python

pytestmark = pytest.mark.slow
COUNT = 30


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    done = run_python("-m", "tests.formats.fuzzing", folder, COUNT, 0, *SAMPLES)
    lines = done.stdout.splitlines()
    assert done.returncode == 0, (lines[-1:], done.stderr)
    return list(map(json.loads, lines[1::2]))


@pytest.mark.parametrize("name", SAMPLES)
def test_damage_gives_our_error_or_a_load_that_no_checksum_contradicts(trials, name):
    own = [trial for trial in trials if trial["sample"] == name]
    allowed = {"refused", "warned", "same"} | (set() if name in CHECKSUMMED else {"different"})
    assert [trial for trial in own if trial["outcome"] not in allowed] == []
    assert len(own) == COUNT
    assert any(trial["outcome"] == "refused" for trial in own)


def test_damage_to_a_loose_orbax_array_changes_only_that_array(trials):
    own = [t for t in trials if (t["sample"], t["outcome"]) == ("orbax-no-ocdbt", "different")]
    assert own
    for trial in own:
        folder, name = trial["file"].split("/")
        owner = folder.replace(".", "/")
        kinds = ("value", "type") if name == ".zarray" else ("value",)
        assert trial["detail"] in [{owner: kind} for kind in kinds], trial
