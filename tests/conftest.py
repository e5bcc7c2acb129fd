import os
from pathlib import Path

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
