import functools
import json
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings

from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.readers import find_inputs
from maskwork.errors import UserError
from maskwork.io.hub import locate
from tests.corpus import documents, tiny
from tests.ranks import launch

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# Tests run on the CPU on any machine. Those of test_real_gpu.py give the GPUs back to processes of their own.
os.environ.setdefault("MASKWORK_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def model_cache(tmp_path_factory, monkeypatch):
    """Where models from URLs are downloaded to."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder / "maskwork" / "models"


@pytest.fixture
def caplog(caplog, monkeypatch):
    """A command that ran earlier in this process has cut our log off from the root's."""
    monkeypatch.setattr(logging.getLogger("maskwork"), "propagate", True)
    return caplog


@pytest.fixture(scope="session")
def corpora():
    folder = os.environ.get("MASKWORK_TEST_CORPORA", "")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MASKWORK_TEST_CORPORA does not name a folder of public corpora")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def hub():
    def fetch(name):
        try:
            return locate(name, weights=True)
        except UserError as error:
            pytest.skip(str(error))

    return fetch


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "reference.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents()))
    return path


@pytest.fixture(scope="session")
def corpus(text_file, tmp_path_factory):
    """A prepared folder whose vocabulary no tensor group divides."""
    out = tmp_path_factory.mktemp("corpus")
    Preparation(find_inputs([text_file]), out, vocab_size=601, valid_fraction=0.05).run()
    return out


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """`trained(family, *overrides)` is a finished run of one process, made once."""

    @functools.cache
    def run(family, *overrides):
        out = tmp_path_factory.mktemp(family)
        launch(*tiny(family, corpus, out, *overrides)).ok()
        return out

    return run


@pytest.fixture
def cli(capfd, monkeypatch):
    """Run the command line in this process: `cli("data", "dump", folder)` has `status`, `out` and `err`."""
    from maskwork.launcher.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["maskwork", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended, mock.patch.dict(os.environ):
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(status=ended.value.code or 0, out=out, err=err)

    return run
