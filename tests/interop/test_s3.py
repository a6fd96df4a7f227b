"""A real MinIO server on loopback, some of the time behind a proxy that counts and cuts."""

import os
import socket
import traceback
import uuid

import numpy as np
import pytest
import s3fs
import tensorstore

import tensorkeep as tk
from tensorkeep.formats.storage import storage_for
from tests import servers
from tests.formats.remotely import RemoteCheckedReaders, RemoteReaders, RemoteWriters, mirroring
from tests.formats.stores import StoreConformance, every_commit, files_under
from tests.servers import KEY, REGION, SECRET, s3_options
from tests.support import assert_same, assert_tensors, case, random_tensor, run_python

ARRAYS = {"b": np.arange(3), "w": random_tensor("float32", (300, 500))}
#: Three chunks, and more than one part of an upload.
LARGE = {"b": np.arange(4), "w": random_tensor("float32", (6000, 1000))}


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture(autouse=True)
def environment(port, monkeypatch):
    """No client may find the machine's own settings, or look for a metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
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
def proxy(port):
    with servers.proxy(port) as proxy:
        proxy.options = s3_options(proxy.server_address[1])
        yield proxy


def allow_anyone(admin, root, *actions):
    bucket = root.removeprefix("s3://")
    policy = (
        '{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": "*", '
        f'"Action": {list(actions)}, "Resource": ["arn:aws:s3:::{bucket}/*"]}}]}}'
    )
    admin.call_s3("put_bucket_policy", Bucket=bucket, Policy=policy.replace("'", '"'))


def chunk_clients(proxy):
    return {(client, method) for client, method, path in proxy.requests if "/c." in path}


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


@pytest.mark.parametrize("way", ["options", "client_kwargs", "profile", "environment"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_tensorstore_moves_the_chunks_with_the_same_keys(
    root, proxy, monkeypatch, tmp_path, way, compression
):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    lines = "".join(f"{name} = {value}\n" for name, value in keys.items())
    (tmp_path / "keys").write_text(f"[mine]\n{lines}[other]\n{lines.replace(SECRET, 'wrong')}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    if way == "environment":
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    else:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        monkeypatch.setenv("AWS_PROFILE", "other")
    options = {
        "options": proxy.options,
        "client_kwargs": {"client_kwargs": {"endpoint_url": proxy.url, **keys}},
        "profile": {"profile": "mine", "endpoint_url": proxy.url},
        "environment": None,
    }[way]
    before = dict(os.environ)
    tk.save(f"{root}/m", ARRAYS, compression=compression, storage_options=options)
    assert_same(tk.load(f"{root}/m", storage_options=options), ARRAYS)
    assert chunk_clients(proxy) == {("tensorstore", "PUT"), ("tensorstore", "GET")}
    assert dict(os.environ) == before


def test_options_that_tensorstore_lacks_keep_the_data_with_s3fs(root, proxy, admin):
    options = proxy.options | {"s3_additional_kwargs": {"CacheControl": "no-store"}}
    tk.save(f"{root}/m", ARRAYS, compression="zstd", storage_options=options)
    assert_same(tk.load(f"{root}/m", storage_options=options), ARRAYS)
    assert chunk_clients(proxy) == {("s3fs", "PUT"), ("s3fs", "GET")}


@every_commit
def test_a_public_bucket_that_cannot_be_listed_is_read_anonymously(root, admin, proxy, name):
    tk.save(f"{root}/{name}", ARRAYS)
    options = {"anon": True, "endpoint_url": proxy.url}
    with pytest.raises(tk.StorageError, match="denied"):
        tk.latest_checkpoint(f"{root}/{name}", storage_options=options)
    allow_anyone(admin, root, "s3:GetObject")
    assert_same(tk.load(f"{root}/{name}", storage_options=options), ARRAYS)
    assert chunk_clients(proxy) <= {("tensorstore", "GET")}
    with pytest.raises(tk.StorageError, match="Denied"):
        tk.save(f"{root}/{name}", {}, overwrite=True, storage_options=options)


def test_plain_tensorstore_reads_what_was_saved(root):
    tk.save(f"{root}/m", {"w": ARRAYS["w"]}, compression="zstd")
    (metadata,) = [file for file in files_under(root) if file.endswith("zarr.json")]
    storage, folder = storage_for(os.path.dirname(metadata))
    array = tensorstore.open({"driver": "zarr3", "kvstore": storage.kvstore(folder)}).result()
    assert_same(array.read().result(), ARRAYS["w"])


@every_commit
def test_opening_fetches_only_the_index(root, proxy, name):
    tk.save(f"{root}/{name}", LARGE)
    assert set(tk.open(f"{root}/{name}", storage_options=proxy.options).tensors) == set(LARGE)
    assert proxy.downloaded < 100_000
    assert len(proxy.requests) < 30


def test_a_region_fetches_only_its_chunks(root, proxy):
    tk.save(f"{root}/m", LARGE)
    with tk.open(f"{root}/m", storage_options=proxy.options) as checkpoint:
        proxy.reset()
        assert_same(checkpoint.read("w", np.s_[3000:3002, 5]), LARGE["w"][3000:3002, 5])
    assert [path.rpartition("/")[2] for _, _, path in proxy.requests] == ["c.1.0"]


@pytest.mark.parametrize(
    ("name", "commit"),
    [
        ("native", b"/native/tensorkeep.json "),
        ("m.ckpt", b".index "),
        ("m.safetensors", b"?uploadId"),
    ],
)
@pytest.mark.parametrize("moment", ["in the data", "before the commit", "after the commit"])
def test_a_cut_connection_leaves_a_whole_checkpoint(root, proxy, name, commit, moment):
    def cut_when(data, sent):
        if moment == "in the data":
            return sent > 10 << 20
        line = data.partition(b"\n")[0]
        return line.startswith((b"PUT /", b"POST /")) and commit in line and b"partN" not in line

    url = f"{root}/{name}"
    tk.save(url, ARRAYS)
    proxy.reset(cut_when=cut_when, lose_answer=moment == "after the commit")
    options = proxy.options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    with pytest.raises(tk.StorageError):
        tk.save(url, LARGE, overwrite=True, storage_options=options)
    assert proxy.is_cut
    tk.verify(url)
    found = tk.load(url)
    assert_same(found, LARGE if proxy.lose_answer and found["b"].size == 4 else ARRAYS)
    tk.save(url, {"b": np.arange(5)}, overwrite=True)
    assert_same(tk.load(url), {"b": np.arange(5)})
    if (name, moment) == ("native", "in the data"):
        assert len(files_under(url)) == 3


@every_commit
def test_a_connection_cut_while_reading_is_not_called_damage(root, proxy, name):
    tk.save(f"{root}/{name}", ARRAYS)
    options = proxy.options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    with tk.open(f"{root}/{name}", storage_options=options) as checkpoint:
        proxy.is_cut = True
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
    monkeypatch.setattr("tensorkeep.formats.storage.s3.CONTACT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = s3_options(silent.getsockname()[1])
        with pytest.raises(tk.StorageError, match="no answer"):
            tk.open("s3://bucket/m", storage_options=options)


def test_an_exclusive_create_is_left_to_the_server(root, tmp_path):
    storage, path = storage_for(f"{root}/file")
    storage.replace_file(path, b"first")
    for size in (1, 20 << 20):
        (tmp_path / "second").write_bytes(bytes(size))
        with pytest.raises(FileExistsError):
            storage._objects.upload(path[5:], str(tmp_path / "second"), replace=False)
    assert storage.read(path, 100) == b"first"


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
