"""Raw text in a run is prepared once, and the run keeps only the copy that it uses."""

import os
import shutil

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare import run_cache
from maskwork.data_pipeline.readers import find_inputs
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from tests.corpus import documents, tiny
from tests.ranks import launch


def test_only_a_change_of_content_prepares_again(corpus, tmp_path, monkeypatch):
    text, tokenizer = tmp_path / "a.txt", load_tokenizer(corpus)

    def copy():
        return run_cache.PreparedCopies(tmp_path / "cache", tokenizer).of(find_inputs([text]))

    text.write_text("The river bends.")
    first = copy()
    with monkeypatch.context() as patch:
        patch.delattr(run_cache, "Preparation")
        os.utime(text, (1, 1))
        assert copy() == first
        patch.delattr(run_cache, "_content_hash")
        assert copy() == first
    text.write_text("The river flows.")
    assert ["".join(parts) for parts in Corpus(copy()).documents()] == ["The river flows."]


def test_old_copies_go_once_the_run_goes_on(corpus, tmp_path):
    text, cache = tmp_path / "a.txt", tmp_path / "run" / "data"
    command = tiny("gpt", text, tmp_path / "run", f"data.tokenizer={corpus}")
    text.write_text(documents()[1])
    launch(*command, "train.stop_at=1").ok()
    (cache / "notes").mkdir()
    own = set(cache.iterdir())
    text.write_text(documents()[2])
    assert launch(*command).status == 2
    assert set(cache.iterdir()) == own
    shutil.copytree(corpus, cache / "0123456789abcdef")  # as a job that was killed leaves one
    text.write_text(documents()[1])
    launch(*command, "train.stop_at=2").ok()
    assert set(cache.iterdir()) == own
