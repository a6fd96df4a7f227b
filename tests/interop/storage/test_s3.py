"""A real MinIO server on loopback, some of the time behind a gateway with hooks."""

import os
import socket
import traceback
import uuid

import numpy as np
import pytest
import s3fs
import tensorstore

import tensorkeep as tk
from tests import servers
from tests.formats.remotely import RemoteCheckedReaders, RemoteReaders, RemoteWriters, mirroring
from tests.formats.stores import StoreConformance, every_commit, files_under
from tests.interop.storage.clouds import ARRAYS, LARGE, CloudConformance
from tests.servers import CUT, KEY, REGION, SECRET, s3_error, s3_options
from tests.support import assert_same, assert_tensors, case, run_python


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture(autouse=True)
def environment(no_settings, port, monkeypatch):
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def admin(port, environment):
    return s3fs.S3FileSystem(**s3_options(port), use_listings_cache=False)


@pytest.fixture
def root(admin):
    bucket = uuid.uuid4().hex
    admin.mkdir(bucket)
    return f"s3://{bucket}"


@pytest.fixture
def proxy(port, environment, monkeypatch):
    with servers.gateway(port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.options = s3_options(proxy.server_port)
        yield proxy


def allow_anyone(admin, root, *actions):
    bucket = root.removeprefix("s3://")
    policy = (
        '{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": "*", '
        f'"Action": {list(actions)}, "Resource": ["arn:aws:s3:::{bucket}/*"]}}]}}'
    )
    admin.call_s3("put_bucket_policy", Bucket=bucket, Policy=policy.replace("'", '"'))


@pytest.fixture
def mirror(root):
    return mirroring(root)


class TestS3(StoreConformance):
    pass


class TestReaders(RemoteReaders):
    pass


class TestCheckedReaders(RemoteCheckedReaders):
    pass


class TestWriters(RemoteWriters):
    pass


def written(request):
    is_end = request.method == "POST" and "uploadId" in request.query
    return request.path if is_end or (request.method == "PUT" and not request.query) else ""


class TestFaults(CloudConformance):
    written = staticmethod(written)

    def refusal(self, status):
        return s3_error(status, "AccessDenied")


@pytest.mark.parametrize("way", ["options", "client_kwargs", "profile", "environment"])
def test_keys_come_from_wherever_s3fs_takes_them(root, proxy, monkeypatch, tmp_path, way):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    lines = "".join(f"{name} = {value}\n" for name, value in keys.items())
    (tmp_path / "keys").write_text(f"[mine]\n{lines}[other]\n{lines.replace(SECRET, 'wrong')}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    if way != "environment":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        monkeypatch.setenv("AWS_PROFILE", "other")
    options = {
        "options": proxy.options,
        "client_kwargs": {"client_kwargs": {"endpoint_url": proxy.url, **keys}},
        "profile": {"profile": "mine", "endpoint_url": proxy.url},
        "environment": None,
    }[way]
    before = dict(os.environ)
    tk.save(f"{root}/m", ARRAYS, storage_options=options)
    assert_same(tk.load(f"{root}/m", storage_options=options), ARRAYS)
    assert dict(os.environ) == before


def test_additional_arguments_go_with_every_write(root, proxy):
    options = proxy.options | {"s3_additional_kwargs": {"CacheControl": "no-store"}}
    tk.save(f"{root}/m", ARRAYS, compression="zstd", storage_options=options)
    assert_same(tk.load(f"{root}/m", storage_options=options), ARRAYS)
    assert {each.headers["Cache-Control"] for each in proxy.requests if written(each)} == {
        "no-store"
    }


@every_commit
def test_a_public_bucket_that_cannot_be_listed_is_read_anonymously(root, admin, proxy, name):
    tk.save(f"{root}/{name}", ARRAYS)
    options = {"anon": True, "endpoint_url": proxy.url}
    with pytest.raises(tk.StorageError, match="denied"):
        tk.latest_checkpoint(f"{root}/{name}", storage_options=options)
    allow_anyone(admin, root, "s3:GetObject")
    assert_same(tk.load(f"{root}/{name}", storage_options=options), ARRAYS)
    with pytest.raises(tk.StorageError, match="Denied"):
        tk.save(f"{root}/{name}", {}, overwrite=True, storage_options=options)


def test_plain_tensorstore_reads_what_was_saved(root, port):
    tk.save(f"{root}/m", {"w": ARRAYS["w"]}, compression="zstd")
    (metadata,) = [file for file in files_under(root) if file.endswith("zarr.json")]
    bucket, _, folder = metadata[5:].removesuffix("zarr.json").partition("/")
    store = {"driver": "s3", "bucket": bucket, "path": folder, "aws_region": REGION}
    store |= {"endpoint": f"http://127.0.0.1:{port}", "aws_credentials": {"type": "environment"}}
    array = tensorstore.open({"driver": "zarr3", "kvstore": store}).result()
    assert_same(array.read().result(), ARRAYS["w"])


@every_commit
def test_opening_fetches_only_the_index(root, proxy, name):
    tk.save(f"{root}/{name}", LARGE)
    proxy.reset()
    assert set(tk.open(f"{root}/{name}", storage_options=proxy.options).tensors) == set(LARGE)
    assert proxy.downloaded < 100_000
    assert len(proxy.requests) < 30


def test_a_region_fetches_only_its_chunks(root, proxy):
    tk.save(f"{root}/m", LARGE)
    with tk.open(f"{root}/m", storage_options=proxy.options) as checkpoint:
        proxy.reset()
        assert_same(checkpoint.read("w", np.s_[3000:3002, 5]), LARGE["w"][3000:3002, 5])
    assert [each.path.rpartition("/")[2] for each in proxy.requests] == ["c.1.0"]


@every_commit
@pytest.mark.parametrize("moment", ["in the data", "before the commit", "after the commit"])
def test_a_line_that_stays_cut_leaves_a_whole_checkpoint(root, proxy, name, moment):
    def cut(request):
        if not cuts and (len(request.body) > 1 << 20 if "data" in moment else is_commit(request)):
            cuts.append(request.forward() if "after" in moment else request)
        return CUT if cuts else None

    url, cuts, is_commit = f"{root}/{name}", [], TestFaults().writes(name)
    tk.save(url, ARRAYS)
    proxy.reset(cut)
    with pytest.raises(tk.StorageError):
        tk.save(url, LARGE, overwrite=True, storage_options={"retry_seconds": 0.2})
    proxy.reset()
    tk.verify(url)
    assert_same(tk.load(url), LARGE if "after" in moment else ARRAYS)
    if "before" in moment:  # It arrives after all, and its data must still be there.
        assert cuts[0].forward().status == 200
        assert_same(tk.load(url), LARGE)
    tk.save(url, {"b": np.arange(5)}, overwrite=True)
    assert_same(tk.load(url), {"b": np.arange(5)})
    if (name, moment) == ("native", "in the data"):
        assert len(files_under(url)) == 3


@every_commit
def test_a_connection_cut_while_reading_is_not_called_damage(root, proxy, name):
    tk.save(f"{root}/{name}", ARRAYS)
    options = proxy.options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    with tk.open(f"{root}/{name}", storage_options=options) as checkpoint:
        proxy.reset(lambda _: CUT)
        with pytest.raises(tk.StorageError, match="network"):
            checkpoint.read("w")


@pytest.mark.parametrize(
    "call", [tk.open, tk.latest_checkpoint, lambda u, **o: tk.save(u, {}, **o)]
)
@pytest.mark.parametrize("wrong", ["bucket", "key", "secret", "endpoint", "service"])
def test_a_wrong_setting_is_named(root, port, tmp_path, wrong, call):
    with servers.serving(tmp_path) as web:
        change, message = {
            "bucket": ({}, "no bucket 'absent'"),
            "key": ({"key": "sesamekey"}, "does not know this access key"),
            "secret": ({"secret": "sesame"}, "secret does not fit"),
            "endpoint": (s3_options(servers.free_port()), "Check the endpoint"),
            "service": ({"endpoint_url": web.url}, "does not answer as S3"),
        }[wrong]
        url = "s3://absent/m" if wrong == "bucket" else f"{root}/m"
        with pytest.raises(tk.StorageError, match=message) as caught:
            call(url, storage_options=s3_options(port) | change)
    shown = "".join(traceback.format_exception(caught.value))
    assert "sesame" not in shown
    assert SECRET not in shown


def test_an_endpoint_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr("tensorkeep.formats.storage.retries.CONTACT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = s3_options(silent.getsockname()[1])
        with pytest.raises(tk.StorageError, match="no answer"):
            tk.open("s3://bucket/m", storage_options=options)


def test_a_forked_child_reads_what_its_parent_opened(root):
    script = f"""
import os, numpy, tensorkeep as tk
tk.save("{root}/m", {{"w": numpy.ones(1 << 17)}}, compression="zstd")
checkpoint = tk.open("{root}/m")
if os.fork() == 0:
    print(checkpoint.read("w").sum(), flush=True)
    os._exit(0)
os.wait()
"""
    result = run_python("-c", script)
    assert result.stdout == "131072.0\n", result.stderr


@pytest.mark.parametrize("format", ["torch", "orbax", "huggingface", "keras-zip"])
@pytest.mark.filterwarnings("ignore:.*there is no config.json", "ignore:.*its keys begin with")
def test_other_libraries_formats_are_written_to_a_bucket(root, format):
    source, target = case("keras3-zip"), f"{root}/model"
    tk.convert(source.path, target, format=format)
    assert_tensors(target, source.expected["tensors"])
    with pytest.raises(tk.CheckpointExistsError):
        tk.convert(source.path, target, format=format)
