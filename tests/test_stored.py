"""Shards and checkpoints that an earlier release wrote still open, and go on as they did."""

import json
import shutil
from pathlib import Path

import pytest

from tests.ranks import history, launch

STORED = Path(__file__).parent / "stored"


def test_format_1(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(STORED / "1", tmp_path / "copy"))
    assert json.loads(cli("data", "dump", "corpus").out)["text"].endswith(
        "Line 11 of a text that is stored in format one. "
    )
    assert cli("export", "run", "--out", "exported").status == 0
    assert "after step 2" in launch("train", "run/config.yaml", "train.stop_at=null").ok().err
    assert [line["loss"] for line in history("run")] == pytest.approx([6.09648, 5.83479, 6.01593, 5.99877], abs=1e-4)


def test_format_2(tmp_path, monkeypatch):
    """Two ranks saved it in the second of three phases, with Muon. The losses are an unbroken run's on one process."""
    monkeypatch.chdir(shutil.copytree(STORED / "2", tmp_path / "copy"))
    shutil.copytree(STORED / "1" / "corpus", "corpus")
    assert "after step 3" in launch("train", "run/config.yaml", "train.stop_at=null").ok().err
    losses = [6.06487, 5.93342, 6.10067, 6.1169, 6.01746, 5.93751]
    assert [line["loss"] for line in history("run")] == pytest.approx(losses, abs=1e-4)


def test_a_newer_checkpoint_is_refused_and_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "1", tmp_path / "copy"))
    manifest = Path("run/checkpoints/step-00000002/manifest.json")
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    ended = launch("train", "run/config.yaml")
    assert ended.status == 2 and "has format 99" in ended.err and manifest.exists()
