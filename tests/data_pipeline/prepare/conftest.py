import json

import pytest

from tests.data_pipeline.prepare.support import make_small


@pytest.fixture
def small(monkeypatch):
    make_small(monkeypatch.setattr)


@pytest.fixture
def prepare(cli, corpus, tmp_path):
    """`data prepare`, which must succeed. It gives the counts."""

    def run(*arguments, out=tmp_path / "out", tokenizer=corpus):
        ended = cli(
            "data", "prepare", *arguments, "--out", out, "--json", *["--tokenizer", tokenizer] * bool(tokenizer)
        )
        assert ended.status == 0, ended.err
        return json.loads(ended.out)

    return run
