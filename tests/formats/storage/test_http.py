"""What real web servers, mirrors and proxies do."""

import email.utils
import itertools
import time

import numpy as np
import pytest

import tensorkeep as tk
from tests.formats.stores import every_commit
from tests.servers import CUT, Answer, first, free_port, gateway, ranged, serving
from tests.support import assert_same

ARRAYS = {name: np.full(100_000, n) for n, name in enumerate("abc")}
DAYS = [f"{day:02d} Jan 2024 00:00:00 GMT" for day in (1, 2, 3)]


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "m.npz", **ARRAYS)
    return (tmp_path / "m.npz").read_bytes()


def one_file(data, headers=lambda request: {}):
    return lambda r: ranged(r, data, headers(r)) if r.path == "/m.npz" else Answer(404)


def test_a_signed_redirect_arrives_unaltered(data):
    signed = "/blob%7E1?name=a%3Ab%2Fc&signature=%7e%3D"

    def serve(request):
        if request.path == "/m.npz":
            return Answer(302, headers={"Location": server.url + signed})
        return ranged(request, data) if request.target == signed else Answer(403)

    with gateway(hook=serve) as server:
        assert_same(tk.load(f"{server.url}/m.npz"), ARRAYS)


def test_what_head_says_does_not_matter(data):
    serve = one_file(data, lambda _: {"ETag": '"a"'})
    with gateway(hook=lambda r: Answer(404) if r.method == "HEAD" else serve(r)) as server:
        assert_same(tk.load(f"{server.url}/m.npz"), ARRAYS)


@pytest.mark.parametrize(
    "mirrors",
    [
        [{"ETag": '"a"', "Last-Modified": day} for day in DAYS],
        [{"Last-Modified": day} for day in DAYS],
        [{"ETag": f'"{day}"'} for day in DAYS[:2]],
        [{"ETag": '"a"', "Last-Modified": DAYS[0]}, {"Last-Modified": DAYS[0]}, {}],
    ],
)
def test_mirrors_may_take_turns(data, mirrors):
    turns = itertools.cycle(mirrors)
    with (
        gateway(hook=one_file(data, lambda _: next(turns))) as server,
        tk.open(f"{server.url}/m.npz") as checkpoint,
    ):
        assert_same({key: checkpoint.read(key) for key in ARRAYS}, ARRAYS)


@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
def test_a_replaced_file_is_not_taken_for_a_mirror(data, header):
    with gateway(hook=one_file(data, lambda _: {header: DAYS[0]})) as server:
        checkpoint = tk.open(f"{server.url}/m.npz")
        server.reset(one_file(data, lambda _: {header: DAYS[1]}))
        with pytest.raises(tk.CorruptCheckpointError, match="changed"):
            checkpoint.read("b")


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(data, monkeypatch, as_date):
    waits, serve = [], one_file(data)
    monkeypatch.setattr("tensorkeep.formats.storage.retries.pause", lambda s: not waits.append(s))
    after = email.utils.formatdate(time.time() + 500, usegmt=True) if as_date else "500"
    busy = first(1, bool, lambda _: Answer(429, headers={"Retry-After": after}))
    with gateway(hook=lambda request: busy(request) or serve(request)) as server:
        loaded = tk.load(f"{server.url}/m.npz", storage_options={"retry_seconds": "600"})
        assert_same(loaded, ARRAYS)
        server.reset(lambda _: Answer(503, headers={"Retry-After": "500"}))
        with pytest.raises(tk.StorageError, match=r"503.*in 500 s"):
            tk.load(f"{server.url}/m.npz")
    assert waits == [pytest.approx(500, abs=100)]


def test_a_failing_listing_is_no_missing_checkpoint(tmp_path):
    tk.save(tmp_path / "folder/weights.npz", ARRAYS)
    with serving(tmp_path) as files, gateway(files.server_port) as server:
        server.reset(first(2, lambda request: request.path.endswith("/"), lambda _: Answer(503)))
        assert_same(tk.load(f"{server.url}/folder"), ARRAYS)


def test_a_broken_connection_is_made_again(data):
    serve, cut = (
        one_file(data),
        first(4, lambda r: r.headers["Range"] != "bytes=0-0", lambda _: CUT),
    )
    with gateway(hook=lambda request: cut(request) or serve(request)) as server:
        assert_same(tk.load(f"{server.url}/m.npz", storage_options={"retry_seconds": 30}), ARRAYS)


def test_the_proxy_of_the_environment_is_used(data, monkeypatch):
    url = f"http://127.0.0.1:{free_port()}/m.npz"
    with gateway(hook=one_file(data)) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert_same(tk.load(url), ARRAYS)
    assert url in {each.target for each in proxy.requests}


@every_commit
@pytest.mark.parametrize("cache", ["filecache", "blockcache", "simplecache"])
@pytest.mark.filterwarnings("ignore:unclosed file")  # fsspec leaves its blocks to the collector.
@pytest.mark.slow
def test_a_cache_needs_no_listing_and_holds_no_old_version(tmp_path, name, cache):
    options = {cache: {"cache_storage": str(tmp_path / "cache")}}
    with serving(tmp_path, listings=False) as server:
        url = f"{cache}::{server.url}/{name}"
        for arrays in (ARRAYS, {key: -values for key, values in ARRAYS.items()}):
            tk.save(tmp_path / name, arrays, overwrite=True)
            assert_same(tk.load(url, storage_options=options), arrays)
        server.sent.clear()
        assert_same(tk.load(url, storage_options=options), arrays)
        assert sum(server.sent) < 1000
        server.token = "another"
        with pytest.raises(tk.StorageError, match="403"):
            tk.latest_checkpoint(url, storage_options=options)
