import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpora():
    folder = os.environ.get("MASKWORK_TEST_CORPORA", "")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MASKWORK_TEST_CORPORA does not name a folder of public corpora")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def hub():
    from huggingface_hub import snapshot_download

    def fetch(name):
        try:
            wanted = ["*.json", "*.txt", "*.model", "model.safetensors"]
            return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")

    return fetch


@pytest.fixture
def cli(capfd, monkeypatch):
    """Run the command line in this process: `cli("data", "dump", folder)` has `status`, `out` and `err`."""
    from maskwork.launcher.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["maskwork", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(status=ended.value.code or 0, out=out, err=err)

    return run
