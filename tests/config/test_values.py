"""Numbers, durations and paths mean what a person meant, or are refused."""

import json
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from maskwork.config import dump_config, load_config, read_settings
from maskwork.errors import UserError
from maskwork.io.log import print_log
from maskwork.launcher.console import print_result
from tests.recipes import settings_of

BASE = ("data.train=corpus", "out=run")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("SCRATCH", "/scratch")


def from_file(text):
    Path("run.yaml").write_text(text)
    return load_config(
        "run.yaml", ["model.family=gpt", *(each for each in BASE if not text.startswith(each.split("=")[0]))]
    )


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.stop_at", "00001000", 1000),
        ("train.stop_at", "00000090", 90),
        ("train.steps", "1e5", 100_000),
        ("train.steps", "1.0e+5", 100_000),
        ("train.steps", "100_000", 100_000),
        ("train.steps", "10k", 10_000),
        ("train.steps", "2M", 2_000_000),
        ("train.steps", "300B", 300 * 10**9),
        ("train.steps", "1.7T", 17 * 10**11),
        ("train.steps", "4.1M", 4_100_000),
        ("seed", "0x10", 16),
        ("train.skip_batches", "[[0010, 1k]]", ((10, 1000),)),
        ("train.time_limit", "04:00:00", 14400),
        ("train.time_limit", "4:00:00", 14400),
        ("train.time_limit", "30:00", 1800),
        ("train.time_limit", "1-12:00:00", 129600),
        ("train.time_limit", "1h30m", 5400),
        ("train.time_limit", "90 min", 5400),
        ("train.time_limit", "0.5", 0.5),
        ("train.hang_timeout", "2d", 172800),
        ("optimizer.lr", "3e-4", 3e-4),
        ("objective.rate", "1e-3", 1e-3),
        ("data.storage.cache_size", "2GiB", 2**31),
        ("model.labels", "[yes, no, 007, 1.10]", ("yes", "no", "007", "1.10")),
        ("out", "2024-01-01", Path("2024-01-01")),
        ("out", "001", Path("001")),
        ("out", "~/runs/x", Path("/home/someone/runs/x")),
        ("out", "$SCRATCH/x", Path("/scratch/x")),
        ("model.init_from", "~/model", "/home/someone/model"),
    ],
)
def test_a_value_reads_alike_as_an_override_in_a_file_and_once_stored(key, text, value):
    settings = load_config("gpt-tiny", [*BASE, f"{key}={text}"])
    assert attrgetter(key)(settings) == value
    assert attrgetter(key)(from_file(f"{key}: {text}")) == value
    Path("stored.yaml").write_text(dump_config(settings))
    assert load_config("stored.yaml") == settings
    assert yaml.safe_load(dump_config(settings)) == settings.model_dump(mode="json")


def test_a_familys_key_is_read_by_its_own_type_and_stored_so():
    """YAML takes T5's version for a number."""
    settings = settings_of(read_settings("t5-tiny", [*BASE, "model.version=1.1"]))
    Path("stored.yaml").write_text(dump_config(settings))
    assert settings.model.version == load_config("stored.yaml").model.version == "1.1"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=True", "train.steps: This is a number, not true"),
        ("optimizer.lr=on", "optimizer.lr: This is a number"),
        ("parallel.zero=yes", "parallel.zero: This is a number"),
        ("monitoring.profile=[true]", "monitoring.profile: This is a number"),
        ("train.steps=1:30", "not a whole number"),
        ("train.steps=1.2345k", "not a whole number"),
        ("train.steps=1,000", "not a whole number"),
        ("train.steps=2.5", "fractional"),
        ("checkpoint.every=30m", "a count, not minutes. For millions, write 30M"),
        ("optimizer.lr=3m", "optimizer.lr"),
        ("train.time_limit=soon", "not a duration"),
        ("train.time_limit=1h30", "not a duration"),
        ("train.time_limit=-5", "greater than 0"),
        ("seed=", "seed"),
        ("out=s3://bucket/run", "out: This must be a local path"),
        ("data.storage.cache=gs://bucket", "must be a local path"),
        ("out=$NO_SUCH_VARIABLE/run", r"\$NO_SUCH_VARIABLE .* is not defined"),
    ],
)
def test_a_value_with_no_sure_meaning_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_config("gpt-tiny", [*BASE, override])


def test_dotted_keys_and_empty_sections():
    settings = from_file("train.steps: 5\ntrain: {stop_at: 3}\noptimizer:\nmodel:\ndata: {storage: , seq_len: 8}\n")
    assert (settings.train.steps, settings.train.stop_at, settings.data.seq_len) == (5, 3, 8)
    with pytest.raises(UserError, match=r"'train\.steps' is set twice"):
        from_file("train.steps: 5\ntrain: {steps: 6}")
    own = {"name": "mine:objective", "rates": {"a.b": 1, 2: 3}}
    assert read_settings({"objective": own})["objective"] == own


def test_sources_expand_their_paths_but_not_urls():
    settings = from_file("data.train: [~/a, {path: $SCRATCH/b}, 'https://host/$SCRATCH', 2024]")
    paths = [source.path for source in settings.data.train]
    assert paths == ["/home/someone/a", "/scratch/b", "https://host/$SCRATCH", "2024"]
    assert load_config("gpt-tiny", BASE).out == Path(read_settings({"out": Path("run")})["out"])


@pytest.mark.parametrize(
    "command",
    [
        "report run --out",
        "embed model --input lines.txt --out",
        "finetune qa model --train a --valid b --out",
        "evaluate qa model --data a --predictions",
        "attack model --data a --out",
        "harden model --train a --valid b --out",
    ],
)
def test_no_command_writes_a_url_as_a_folder(command, cli, tmp_path):
    ended = cli(*command.split(), "s3://bucket/x")
    assert ended.status == 2 and "must be a local path" in ended.err and not list(tmp_path.iterdir())


def test_a_corpus_goes_to_the_place_that_its_url_names_or_nowhere(cli, text_file, tmp_path):
    command, before = ("data", "prepare", text_file, "--vocab-size", 500, "--out"), set(tmp_path.iterdir())
    for url, message in (
        ("s3:/bucket/x", "must be a local path"),
        ("ftp://127.0.0.1/x", "is not a folder"),
        ("ftp://someone:hush@127.0.0.1/x", "URL of a store"),
    ):
        assert (ended := cli(*command, url)).status == 2 and message in ended.err and "hush" not in ended.err
    assert cli(*command, f"file://{tmp_path}/x").status == 0
    assert set(tmp_path.iterdir()) - before == {tmp_path / "x"} and (tmp_path / "x" / "manifest.json").is_file()


def test_arguments_take_counts_and_the_home_folder(cli, text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    ended = cli("data", "prepare", text_file, "--out=~/corpus", "--vocab-size", "0.5k", "--json")
    assert json.loads(ended.out)["vocab_size"] == 500 and (tmp_path / "home/corpus/manifest.json").is_file()
    assert "at most" in cli("data", "prepare", text_file, "--out=other", "--vocab-size=1T").err
    assert "at least 1" in cli("plan", "gpt-tiny", "--memory=1GiB", "--devices=0").err


def test_output_keeps_every_script_and_passes_no_control_code(capsys):
    text = "中文 \x1b[2J\x9b"
    print_result({"outputs": [text]}, "", as_json=True)
    print_result({}, text, as_json=False)
    print_log(text)
    out, err = capsys.readouterr()
    assert json.loads(out.splitlines()[0]) == {"outputs": [text]}
    assert (out + err).count("中文") == 3 and not {"\x1b", "\x9b"} & set(out + err)
