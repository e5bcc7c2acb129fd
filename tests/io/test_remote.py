"""Training from real servers on loopback, which fail, gives the losses of training from disk."""

import http.server
import itertools
import os
import shutil
import subprocess
import threading
import time
from contextlib import suppress

import pytest

from maskwork.config import StorageConfig
from maskwork.data_pipeline.corpus import Corpus, is_prepared
from maskwork.distributed.launcher_env import free_port
from maskwork.errors import UserError
from maskwork.io.storage import Storage
from tests.corpus import documents, tiny
from tests.ranks import Job, assert_same_run, history, launch, wait_for

LONG = ("train.steps=150", "train.valid_every=50")


@pytest.fixture
def server(corpus):
    """`server.faults` says what happens to each request in turn."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self, send=True):
            path = corpus / self.path.partition("?")[0].lstrip("/")
            fault = next(made.faults)
            made.requests.append(self.path)
            if fault == "hang up":
                return None
            if fault == "forbid" or (fault == "hide what is missing" and not path.is_file()):
                return self.send_error(403)
            if not path.is_file() or fault == "busy":
                return self.send_error(503 if path.is_file() else 404)
            body = path.read_bytes()
            span = self.headers["Range"] if fault != "no ranges" else None
            if span:
                first, last = span.removeprefix("bytes=").split("-")
                body = body[int(first) : int(last) + 1]
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(
                    {"drop": body[: len(body) // 2], "stall": b"", "garble": body[::-1] if span else body}.get(
                        fault, body
                    )
                    if send
                    else b""
                )
            return time.sleep(1 if fault == "stall" else 0)

        def do_HEAD(self):
            self.do_GET(send=False)

        def log_message(self, *arguments):
            pass

    made = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    made.url = f"http://127.0.0.1:{made.server_port}"
    made.faults = itertools.repeat(None)
    made.requests = []
    threading.Thread(target=made.serve_forever, args=(0.02,), daemon=True).start()
    yield made
    made.shutdown()
    made.server_close()


def test_a_server_that_stalls_drops_and_garbles(server, corpus, trained, tmp_path):
    server.faults = itertools.cycle(
        [None, "drop", None, None, "stall", None, "no ranges", "garble", None, None, "busy", None, None]
    )
    ended = launch(*tiny("xlnet", server.url, tmp_path, "data.storage.timeout=0.3"), ranks=2).ok()
    assert "trying again" in ended.err
    assert_same_run(tmp_path, trained("xlnet"))


def test_a_raw_file_is_read_in_ranges_that_are_retried(server, corpus):
    expected = (corpus / "tokenizer.json").read_bytes()
    server.faults = itertools.chain(["drop"], itertools.repeat(None))
    with Storage(f"{server.url}/tokenizer.json").open(len(expected)) as file:
        assert file.read(10) == expected[:10]
        file.seek(-5, os.SEEK_END)
        assert file.read() == expected[-5:]


@pytest.mark.parametrize("fault", ["busy", "hang up"])
def test_a_failure_to_give_a_size_is_not_taken_for_a_missing_file(server, corpus, fault):
    storage = Storage(server.url)
    server.faults = itertools.chain([fault] * 4, itertools.repeat(None))
    size = storage.retry(lambda: storage.fs.size(storage.path_of("tokenizer.json")), "it", missing_is_final=True)
    assert size == (corpus / "tokenizer.json").stat().st_size and storage.retries


def test_a_refusal_is_told_from_a_missing_file(server):
    with pytest.raises(UserError, match="does not exist"):
        Storage(server.url, StorageConfig(retries=0)).size("none")
    server.faults, storage = itertools.repeat("forbid"), Storage(server.url, StorageConfig(retries=1))
    for ask in (storage.size, storage.exists):
        with pytest.raises(UserError, match="403"):
            ask("manifest.json")
    assert not storage.retries


def test_a_raw_file_on_a_server_that_forbids_every_other_name(server):
    """So does Amazon's S3, for a signed URL and in a public bucket that cannot be listed."""
    server.faults = itertools.repeat("hide what is missing")
    assert not is_prepared(f"{server.url}/tokenizer.json?signature=1") and is_prepared(server.url)


def test_a_server_that_stays_down_is_named(server):
    corpus = Corpus(server.url, StorageConfig(retries=1))
    corpus.block(0)
    server.faults = itertools.repeat("drop")
    with pytest.raises(UserError, match=r"Cannot read http://127.*/00000-00000\.tar"):
        corpus.block(1)


def test_the_cache_spares_requests_and_keeps_its_bound(server, tmp_path):
    corpus = Corpus(server.url, StorageConfig(cache=tmp_path, cache_size=60_000))
    (tmp_path / "a user's file").write_text("stays")
    expected = [corpus.block(number).tokens.tolist() for number in range(30)]
    assert (
        30_000 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 60_000
        and (tmp_path / "a user's file").exists()
    )
    server.requests.clear()
    assert corpus.block(29).tokens.tolist() == expected[29] and not server.requests
    for path in tmp_path.glob("*/*"):
        path.write_bytes(b"rotten")
    assert corpus.block(29).tokens.tolist() == expected[29] and server.requests


def test_a_rank_reads_only_its_own_lanes(server):
    from tests.data_pipeline.loader.test_lanes import loaders

    mixture = loaders("gpt-tiny", f"data.train={server.url}", "batch.global_size=24").train
    server.requests.clear()
    next(mixture.batches(range(2)))
    mixture.close()
    assert 2 <= sum(path.endswith(".tar") for path in server.requests) <= 6


def test_of_many_sources_only_those_that_rows_draw_are_fetched(server):
    from tests.data_pipeline.loader.test_lanes import loaders, plain

    urls = [f"{server.url}{'/' * (number % 2)}" for number in range(50)]
    mixture = loaders("gpt-tiny", f"data.train={urls}").train
    server.requests.clear()
    plain(mixture.batches(range(4)), 1)
    mixture.close()
    assert 4 <= sum(path.endswith(".tar") for path in server.requests) <= 12


def test_a_cache_that_cannot_be_made_is_the_users_to_fix(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot make the folder .*file/maskwork-blocks"):
        Corpus(server.url, StorageConfig(cache=tmp_path / "file")).block(0)


class SeaweedFs:
    def __init__(self, folder, address="127.0.0.1", host=()):
        """`host` is the prefix of a command in another network namespace."""
        self.folder, self.address, self.host = folder, address, host
        self.ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
        self.grpc = {name: free_port() for name in self.ports}
        self.endpoint = f"http://{address}:{self.ports['s3']}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        flags = [
            f"-{name}.port{kind}={port[name]}"
            for kind, port in (("", self.ports), (".grpc", self.grpc))
            for name in port
        ]
        usage = subprocess.run(["weed", "server", "-h"], capture_output=True, text=True)
        flags += [
            flag
            for flag in ("-master.telemetry=false", "-s3.port.iceberg=0", "-s3.port.lance=0")
            if flag.partition("=")[0] in usage.stdout + usage.stderr
        ]
        command = [
            *self.host,
            "weed",
            "server",
            "-s3",
            f"-dir={self.folder}",
            f"-ip={self.address}",
            f"-ip.bind={self.address}",
            "-master.volumeSizeLimitMB=16",
            "-volume.max=200",
            "-master.raftHashicorp",
            *flags,
        ]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=os.environ | self.environment, stdout=log, stderr=log
            )

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    """An S3 server that the environment names, once it takes files. `store.client` is s3fs's, and `s3://box` exists."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not installed")
    import s3fs

    made = SeaweedFs(tmp_path_factory.mktemp("weed"))
    for name, value in made.environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()  # A client that fsspec has kept would go to an earlier test's server.
    made.client = s3fs.S3FileSystem(endpoint_url=made.endpoint, use_listings_cache=False, skip_instance_cache=True)
    made.client.batch_size = 1  # SeaweedFS fails some requests that overlap, and unlike ours, this client gives up.

    def takes_files():
        with suppress(Exception):
            made.client.makedirs("box", exist_ok=True)
            made.client.pipe("box/other", b"x")
            return True

    made.start()
    try:
        wait_for(takes_files)
        yield made
    finally:
        made.stop()


@pytest.mark.slow
def test_an_s3_server_that_restarts_in_mid_run(store, corpus, text_file, trained, tmp_path):
    for path in [*corpus.glob("[!.]*"), text_file]:
        store.client.pipe(f"box/{'raw' if path == text_file else 'prepared'}/{path.name}", path.read_bytes())
    launch("data", "prepare", "s3://box/raw/*.jsonl", "--out", tmp_path / "again", "--tokenizer", corpus).ok()
    assert ["".join(parts) for parts in Corpus(tmp_path / "again").documents()] == documents()
    with Job(*tiny("t5", "s3://box/prepared", tmp_path / "run", *LONG)) as job:
        wait_for(lambda: history(tmp_path / "run"))
        store.stop()
        wait_for(lambda: "trying again" in job.read("err"))
        store.start()
        job.wait(timeout=200).ok()
    assert_same_run(tmp_path / "run", trained("t5", *LONG), tolerance=0)
