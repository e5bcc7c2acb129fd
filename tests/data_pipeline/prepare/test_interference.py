"""A preparation whose folder is changed under it, by another command or by hand."""

import pytest

from maskwork.data_pipeline.prepare import preparation
from maskwork.data_pipeline.prepare.curation.scanning import Scanner
from maskwork.data_pipeline.prepare.finishing import Finisher
from maskwork.errors import UserError
from tests.data_pipeline.prepare.support import contents, dumped, pages, write

ALONE = ("--shard", "0/1")
"""It takes no lock, like any job in a store."""


@pytest.fixture
def meanwhile(monkeypatch):
    """Do something once, just before a function is first called."""

    def arrange(owner, name, action):
        def first(*arguments):
            monkeypatch.setattr(owner, name, original)
            action()
            return original(*arguments)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, first)

    return arrange


@pytest.fixture
def ending_before(meanwhile):
    def end():
        raise UserError("It ends here.")

    return lambda owner, name: meanwhile(owner, name, end)


@pytest.fixture
def command(corpus, tmp_path, small):
    path = write(tmp_path / "a.jsonl", pages(50))
    return "data", "prepare", path, "--out", tmp_path / "out", "--tokenizer", corpus


@pytest.mark.parametrize("slow", [(preparation, "train_tokenizer"), (Scanner, "scan")])
def test_a_job_that_has_lost_its_folder_writes_nothing_there(slow, meanwhile, prepare, cli, tmp_path):
    flags, out, finished = ("--deduplicate", "near", *ALONE), tmp_path / "out", {}

    def take_over():
        prepare(write(tmp_path / "b.jsonl", pages(4, seed=1)), *flags)
        finished.update(contents(out))

    meanwhile(*slow, take_over)
    ended = cli("data", "prepare", write(tmp_path / "a.jsonl", pages(5)), "--out", out, "--vocab-size", 400, *flags)
    assert ended.status == 2 and "Another has taken the folder" in ended.err and contents(out) == finished


def test_a_task_that_finishes_second_spoils_nothing(command, meanwhile, cli, monkeypatch, tmp_path):
    out, finished = tmp_path / "out", {}

    def finish_and_begin_to_clean_up():
        with monkeypatch.context() as patch:
            patch.setattr(preparation, "clean_up", lambda folder: (out / "unfinished.json").unlink())
            assert cli(*command, *ALONE).status == 0
        max(out.glob(".work/*/shards/*")).unlink()
        finished.update({name: data for name, data in contents(out).items() if not name.startswith(".work")})

    meanwhile(Finisher, "finish", finish_and_begin_to_clean_up)
    assert cli(*command, *ALONE).status == 0 and contents(out) == finished


def test_a_task_removes_no_file_that_another_is_writing_before_the_job_is_finished(command, meanwhile, cli, tmp_path):
    """The other would fail, and find no manifest to tell it that all is well."""
    partial, seen = tmp_path / "out" / ".manifest.json.other.partial", []
    meanwhile(Finisher, "finish", partial.touch)
    meanwhile(preparation, "clean_up", lambda: seen.append(partial.exists()))
    assert cli(*command, *ALONE).status == 0 and seen == [True] and not partial.exists()


def test_a_job_that_was_killed_after_its_manifest_ends_well(command, ending_before, cli, tmp_path):
    ending_before(preparation, "clean_up")
    assert [cli(*command).status for _ in range(2)] == [2, 0] and "nothing is overwritten" in cli(*command).err
    assert dumped(tmp_path / "out") == pages(50) and not (tmp_path / "out" / "unfinished.json").exists()


def test_no_manifest_lists_shards_that_were_removed(command, ending_before, cli, tmp_path):
    out = tmp_path / "out"
    ending_before(Finisher, "finish")
    assert cli(*command).status == 2
    (out / "00000-00001.tar").unlink()
    assert "00000-00001.tar has been removed" in cli(*command).err
    for path in out.glob("[!.]*"):
        path.unlink()
    assert ".work is left of a job that was given up" in cli(*command, *ALONE).err
    assert cli(*command).status == 0 and dumped(out) == pages(50)
