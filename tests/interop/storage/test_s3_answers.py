"""What Amazon's S3 and its imitators answer and MinIO does not, put in by a gateway."""

import time
import warnings

import pytest
import s3fs

import tensorkeep as tk
from tensorkeep.formats.storage import storage_for
from tensorkeep.saver.training.prune import prune
from tests import servers
from tests.formats.stores import every_commit, files_under
from tests.interop.storage.clouds import ARRAYS, KEEP_ONE, LARGE, LEDGER, state, steps_of
from tests.interop.storage.test_s3 import (  # noqa: F401
    admin,
    allow_anyone,
    environment,
    port,
    proxy,
    root,
    written,
)
from tests.servers import CUT, KEY, SECRET, Answer, first, s3_error
from tests.support import assert_same

# ruff: noqa: F811


def is_listing(request):
    return "list-type" in request.query


def is_conditional(request):
    return "If-None-Match" in request.headers or "If-Match" in request.headers


@pytest.fixture
def pauses(monkeypatch):
    """Note each wait between tries, and let the clock run ahead instead."""
    waits, now = [], time.monotonic
    clock = type("Clock", (), {"monotonic": lambda: now() + sum(waits), "time": time.time})
    monkeypatch.setattr("tensorkeep.formats.storage.retries.time", clock)
    monkeypatch.setattr("tensorkeep.formats.storage.retries.pause", lambda s: not waits.append(s))
    monkeypatch.delenv("TENSORKEEP_RETRY_SECONDS")
    return waits


def test_most_of_a_minute_of_slowdown_is_ridden_out(root, proxy, pauses):
    proxy.reset(lambda _: sum(pauses) < 45 and s3_error(503, "SlowDown", Retry_After="7"))
    tk.save(f"{root}/m.npz", ARRAYS)
    assert pauses == [7] * 7


@pytest.mark.parametrize("way", ["variable", "file", "option"])
def test_the_aws_settings_say_how_often_to_try(root, proxy, pauses, monkeypatch, tmp_path, way):
    options = {"config_kwargs": {"retries": {"max_attempts": 29}}} if way == "option" else None
    if way == "variable":
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "30")
    elif way == "file":
        (tmp_path / "config").write_text("[default]\nmax_attempts = 30\nretry_mode = standard\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    proxy.reset(lambda request: written(request) and s3_error(500, "InternalError"))
    with pytest.raises(tk.StorageError, match="Try again later"):
        tk.save(f"{root}/m.npz", ARRAYS, storage_options=options)
    assert sum(bool(written(each)) for each in proxy.requests) == 30


def test_a_service_that_has_answered_before_is_waited_for(root, proxy):
    tk.save(f"{root}/a", state(1))
    proxy.reset(first(5, bool, lambda _: CUT))
    assert_same(tk.load(f"{root}/a"), state(1))


@every_commit
@pytest.mark.parametrize("lands", [False, True])
def test_a_conflict_means_send_it_again(root, proxy, name, lands):
    def conflict(request):
        if lands:
            request.forward()
        return s3_error(409, "ConditionalRequestConflict")

    proxy.reset(first(2, is_conditional, conflict))
    tk.save(f"{root}/{name}", ARRAYS)
    assert_same(tk.load(f"{root}/{name}"), ARRAYS)


def test_a_rivals_equal_data_file_is_not_taken_for_ours(root, proxy):
    """Two saves that shared a claim would mix their other files."""
    url, rival = f"{root}/m.ckpt", {"other": state(1)["w"]}
    proxy.reset(first(1, is_conditional, lambda _: tk.save(url, rival) and None))
    tk.save(url, state(1), overwrite=True)
    assert [file[-14:] for file in files_under(root) if "data" in file] == [
        "00000-of-00002",
        "00001-of-00002",
    ]


def test_an_upload_that_a_conflict_has_ended_begins_again(root, proxy, admin):
    def conflict(request):
        bucket, key = request.path[1:].split("/", 1)
        admin.call_s3(
            "abort_multipart_upload", Bucket=bucket, Key=key, UploadId=request.query["uploadId"]
        )
        return s3_error(409, "ConditionalRequestConflict")

    proxy.reset(first(1, is_conditional, conflict))
    tk.save(f"{root}/m.safetensors", LARGE)
    assert_same(tk.load(f"{root}/m.safetensors"), LARGE)


@pytest.mark.parametrize(
    ("header", "answer", "lack"),
    [
        ("If-None-Match", s3_error(501, "NotImplemented"), "exclusive create"),
        ("If-Match", s3_error(501, "NotImplemented"), "compare-and-swap"),
        ("If-Match", s3_error(412, "PreconditionFailed"), "compare-and-swap"),
    ],
)
def test_a_condition_that_is_turned_down_is_said_once(root, proxy, header, answer, lack):
    proxy.reset(lambda request: header in request.headers and answer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tk.CheckpointWarning)
        for name in ("a", "b.ckpt", "c.safetensors"):
            tk.save(f"{root}/{name}", state(1))
            with pytest.raises(tk.CheckpointExistsError):
                tk.save(f"{root}/{name}", state(2))
            tk.save(f"{root}/{name}", state(3), overwrite=True)
            assert_same(tk.load(f"{root}/{name}"), state(3))
    assert [lack in str(w.message) for w in caught if w.category is tk.CheckpointWarning] == [True]


@pytest.mark.parametrize(
    ("arrays", "times"), [(ARRAYS, 1), (ARRAYS, 2), (ARRAYS, 3), (LARGE, 1), (LARGE, 2)]
)
def test_a_file_that_changes_and_changes_back_costs_no_guarantee(root, port, proxy, arrays, times):
    """S3's ETag is a hash and its times are whole seconds, so such a file seems untouched."""

    def rival(step):
        tk.save(url, state(step), overwrite=True, storage_options=servers.s3_options(port))

    def overtake(request):
        rival(2)
        answers.append(request.forward())
        rival(1)
        return answers[-1]

    def within_one_second(request):
        answer = race(request) or request.forward()
        answer.headers["Last-Modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        return answer

    url, answers, race = f"{root}/m.safetensors", [], first(times, is_conditional, overtake)
    rival(1)
    proxy.reset(within_one_second)
    tk.save(url, arrays, overwrite=True)
    assert [answer.status for answer in answers] == [412] * times
    assert all(is_conditional(request) for request in proxy.requests if written(request))
    assert_same(tk.load(url), arrays)


def test_any_page_may_be_empty_and_truncated(root, proxy):
    def page(request):
        if is_listing(request) and request.query.get("continuation-token") is None:
            firsts[token := str(len(firsts))] = request
            text = "<KeyCount>0</KeyCount><IsTruncated>true</IsTruncated>"
            text += f"<NextContinuationToken>{token}</NextContinuationToken>"
            return Answer(200, f"<ListBucketResult>{text}</ListBucketResult>".encode())
        return firsts.get(request.query.get("continuation-token"), request).forward()

    firsts = {}
    proxy.reset(page)
    for step in (1, 2):
        with tk.CheckpointManager(f"{root}/run", KEEP_ONE) as manager:
            manager.save(step, state(step))
    assert_same(tk.load(f"{root}/run"), state(2))
    assert len(files_under(root)) == 4


@every_commit
def test_a_directory_bucket_lists_only_prefixes_with_a_slash(root, proxy, name):
    def refuse(request):
        return request.query.get("prefix", "")[-1:] not in "/" and s3_error(400, "InvalidRequest")

    proxy.reset(refuse)
    for step in (1, 2):
        tk.save(f"{root}/{name}", state(step), overwrite=True)
    assert_same(tk.load(f"{root}/{name}"), state(2))


def without_listing(request):
    if is_listing(request) or ("uploads" in request.query and request.method == "GET"):
        return s3_error(403, "AccessDenied")
    answer = request.forward()
    return s3_error(403, "AccessDenied") if answer.status == 404 else answer


@pytest.mark.parametrize("format", ["native", "tf-bundle", "safetensors"])
def test_a_run_is_kept_without_the_right_to_list(root, proxy, format):
    proxy.reset(without_listing)
    for steps, latest in (((1, 2), None), ((3,), 2)):
        with tk.CheckpointManager(f"{root}/run", KEEP_ONE, format=format) as manager:
            assert manager.latest_step() == latest
            with pytest.warns(tk.CheckpointWarning, match="cannot be listed") as caught:
                [manager.save(step, state(step)) for step in steps]
            assert len(caught) == 1
    assert_same(tk.load(f"{root}/run"), state(3))
    with pytest.raises(tk.StorageError, match="would not find the request"):
        tk.CheckpointManager(f"{root}/run").pin(3)
    proxy.reset()
    assert {file.split("/")[4] for file in files_under(root)} == {"step-3", LEDGER}


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.filterwarnings("ignore:.*cannot be listed")
def test_a_run_whose_ledger_alone_is_hidden_is_not_saved_over(root, proxy, step):
    def hide(request):
        is_hidden = request.path.endswith(LEDGER) and request.method in ("GET", "HEAD")
        return s3_error(403, "AccessDenied") if is_hidden else without_listing(request)

    with tk.CheckpointManager(f"{root}/run", KEEP_ONE) as manager:
        manager.save(1, state(1))
    before = files_under(root)
    proxy.reset(hide)
    manager = tk.CheckpointManager(f"{root}/run", KEEP_ONE)
    with pytest.raises(tk.StorageError, match=f"{LEDGER}.*access is denied"):
        manager.save(step, state(7))
    proxy.reset()
    assert files_under(root) == before
    assert_same(tk.load(f"{root}/run"), state(1))


@pytest.mark.parametrize("name", ["native", "m.ckpt", "m.safetensors.index.json"])
def test_an_overwrite_without_the_right_to_list_deletes_the_old_data(root, proxy, name):
    proxy.reset(without_listing)
    for arrays in (ARRAYS, LARGE, state(1)):
        tk.save(f"{root}/{name}", arrays, overwrite=True)
    assert_same(tk.load(f"{root}/{name}"), state(1))
    proxy.reset()
    assert sum(map(storage_for(root)[0].size, files_under(root))) < 10_000


def test_keys_that_are_renewed_in_their_file_are_read(root, proxy, monkeypatch, tmp_path):
    def keys(token):
        text = f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {token}\n"
        (tmp_path / "keys").write_text(text)

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    keys("expired")
    with pytest.raises(tk.StorageError, match="secret does not fit"):
        tk.save(f"{root}/m", state(1))
    keys(SECRET)
    with tk.CheckpointManager(f"{root}/run", KEEP_ONE) as manager:
        manager.save(1, state(1))
        # In the middle of a run, the service turns down the client that it has served so far.
        old = manager._storage._objects._fs
        proxy.reset(
            lambda _: manager._storage._objects._fs is old and s3_error(400, "ExpiredToken")
        )
        keys(SECRET + "\n")
        manager.save(2, state(2))
    assert steps_of(f"{root}/run") == [2]


def test_a_version_of_an_object_is_read(root, admin):
    admin.make_bucket_versioned(root[5:])
    url = f"{root}/m.safetensors"
    tk.save(url, state(1))
    version = admin.call_s3("head_object", Bucket=root[5:], Key="m.safetensors")["VersionId"]
    tk.save(url, state(2), overwrite=True)
    assert_same(tk.load(f"{url}?versionId={version}"), state(1))
    admin.rm_file(url)
    assert_same(tk.load(f"{url}?versionId={version}"), state(1))
    with pytest.raises(tk.StorageError, match="only be read"):
        tk.save(f"{url}?versionId={version}", state(3), overwrite=True)


def test_an_access_point_stands_for_the_bucket(root, monkeypatch):
    point, real = "arn:aws:s3:us-east-1:123456789012:accesspoint/weights", s3fs.S3FileSystem.call_s3

    def call(fs, method, **arguments):  # botocore would make a host name of the access point.
        assert arguments["Bucket"] == point
        return real(fs, method, **arguments | {"Bucket": root[5:]})

    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "call_s3", call)
        tk.save(f"s3://{point}/a/m.ckpt", ARRAYS)
        assert_same(tk.load(f"s3://{point}/a"), ARRAYS)
    assert_same(tk.load(f"{root}/a/m.ckpt"), ARRAYS)


def test_a_requester_who_pays_says_so_in_every_request(root, proxy):
    options = {"requester_pays": True}
    for name in ("m", "m.safetensors"):
        tk.save(f"{root}/{name}", LARGE, storage_options=options)
        tk.load(f"{root}/{name}", storage_options=options)
    assert {each.headers["x-amz-request-payer"] for each in proxy.requests} == {"requester"}


def test_the_parts_of_a_killed_upload_go_once_they_are_stale(root, admin, monkeypatch):
    def uploads():
        return admin.call_s3("list_multipart_uploads", Bucket=root[5:]).get("Uploads", [])

    admin.call_s3("create_multipart_upload", Bucket=root[5:], Key="m.npz")
    tk.save(f"{root}/m.npz", state(1))
    assert len(uploads()) == 1
    monkeypatch.setattr("tensorkeep.formats.storage.remote.STALE_SECONDS", -60)
    tk.save(f"{root}/m.npz", state(2), overwrite=True)
    assert not uploads()


def test_a_ledger_that_comes_late_cannot_list_a_deleted_step(root, proxy):
    def hold(request):
        if written(request).endswith(LEDGER) and b'"entries":[{"step":2' in request.body:
            held.append(request)
            return CUT
        return None

    def deliver(request):
        if request.method == "DELETE" and held:
            answers.append(held.pop().forward().status)

    run, held, answers = f"{root}/run", [], []
    with tk.CheckpointManager(run, KEEP_ONE, storage_options={"retry_seconds": 0}) as manager:
        manager.save(1, state(1))
        proxy.reset(hold)
        with pytest.raises(tk.StorageError):
            manager.save(2, state(2))
        proxy.reset(deliver)
        manager.save(3, state(3))
    assert (set(answers), steps_of(run)) == ({412}, [3])


@pytest.mark.parametrize("format", ["native", "tf-bundle", "safetensors"])
def test_one_request_in_ten_fails_and_no_step_is_lost(root, proxy, admin, format):
    """benchmarks/flaky_s3.py runs this for 200 saves."""
    proxy.reset(servers.unreliable(seed=len(format)))
    with tk.CheckpointManager(f"{root}/run", tk.StepBasedCheckpoints(1, 2), format=format) as run:
        for step in range(1, 7):
            assert run.save(step, state(step))
            assert_same(tk.load(f"{root}/run"), state(step))
    prune(f"{root}/run", {})
    assert steps_of(f"{root}/run") == [5, 6]
