import json
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.loader.epochs import EpochLanes
from maskwork.data_pipeline.loader.positions import DataPosition
from maskwork.data_pipeline.split import documents_of, split_of
from maskwork.io.object_store import ObjectStore
from tests.corpus import documents, tiny
from tests.data_pipeline.prepare.support import contents, dropped, dumped, pages, write
from tests.data_pipeline.support import offsets_in
from tests.marks import exhaustive
from tests.ranks import assert_same_run, history, launch

STORED = Path(__file__).parents[2] / "stored"


def test_an_append_changes_only_the_manifest_and_trains_on_nothing_held_out(prepare, cli, tmp_path, small):
    out, old, new = tmp_path / "out", pages(90), pages(90, seed=1)
    prepare(write(tmp_path / "a.jsonl", old), "--valid-fraction", 0.1)
    before, first = contents(out), Corpus(out)
    append = (write(tmp_path / "b.jsonl", new + old), "--append", "--valid-fraction", 0.1)
    assert prepare(*append, tokenizer=None) == prepare(*append, tokenizer=None)
    assert [name for name in before if before[name] != contents(out)[name]] == ["manifest.json"]
    assert dumped(out) == old + new + old and cli("data", "verify", out).status == 0
    whole = Corpus(out)
    assert whole.after(0).manifest == first.manifest and whole.versions == [first.fingerprint, whole.fingerprint]
    then, now = split_of(first), split_of(whole)
    assert set(then.held_out.hashes) < set(now.held_out.hashes)
    assert now.spans[now.spans[:, 0] < first.manifest.tokens].tolist() == then.spans.tolist()
    for bounds, hashes in documents_of(whole):
        assert (now.training.holds(bounds[:, 0]) != np.isin(hashes, now.held_out.hashes)).all()


@pytest.mark.parametrize("first", [(), ("--deduplicate", "exact"), ("--deduplicate", "near")])
def test_copies_of_what_the_corpus_has_go(first, prepare, tmp_path, small):
    old, new, last = pages(80), pages(5, seed=1), pages(5, seed=2)
    prepare(write(tmp_path / "a.jsonl", old), *first)
    prepare(write(tmp_path / "b.jsonl", [old[70], *new, new[0]]), "--append", "--deduplicate", "exact")
    copies = [old[1], f"Also {old[2]}", new[3], f"Also {new[4]}"]
    prepare(write(tmp_path / "c.jsonl", copies + last), "--append", "--deduplicate", "near")
    counts = prepare(write(tmp_path / "d.jsonl", [last[0].upper()]), "--append", "--deduplicate", "near")
    assert dumped(tmp_path / "out") == old + new + last and len(counts["earlier"]) == 2
    reasons = dict.fromkeys(["b0", "b6", "c0", "c2"], "exact copy") | dict.fromkeys(["c1", "c3", "d0"], "near copy")
    assert {name: line["reason"] for name, line in dropped(tmp_path / "out").items()} == reasons
    assert sum(sum(by_source.values()) for by_source in counts["dropped"].values()) == len(reasons)


def test_no_near_copy_crosses_the_split(prepare, tmp_path):
    def pages_on_both_sides(folder):
        corpus = Corpus(folder)
        starts = np.concatenate([batch.bounds[:, 0] for batch in documents_of(corpus)])
        sides = {
            (text[-99:], side)
            for text, side in zip(dumped(folder), split_of(corpus).training.holds(starts), strict=True)
        }
        return len(sides) - len({page for page, _ in sides})

    first = write(tmp_path / "a.jsonl", [f"{word} {page}" for word in ("One", "Two") for page in pages(30)])
    later = write(tmp_path / "b.jsonl", [f"Three {page}" for page in pages(31)])
    for kind in ("exact", "near"):
        for inputs in ((first,), (later, "--append")):
            prepare(*inputs, "--deduplicate", kind, "--valid-fraction", 0.2, out=tmp_path / kind)
    assert pages_on_both_sides(tmp_path / "near") == 0 < pages_on_both_sides(tmp_path / "exact")


def test_exact_copies_are_found_in_shards_that_do_not_give_their_text_back(prepare, tmp_path):
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "one": 1, "two": 2, ".": 3}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.save(str(tmp_path / "lower.json"))
    prepare(write(tmp_path / "a.jsonl", ["One. Two.", "Two."]), tokenizer=tmp_path / "lower.json")
    more = write(tmp_path / "b.jsonl", [" ", "One.", "One. Two."])
    prepare(more, "--append", "--deduplicate", "exact", tokenizer=None)
    assert list(dropped(tmp_path / "out")) == ["b2"]


@pytest.mark.parametrize("name", ["1", "3", "chats"])
def test_corpora_of_earlier_formats_take_an_append(name, prepare, cli, tmp_path):
    out = shutil.copytree(STORED / name / "corpus", tmp_path / "out")
    old, fingerprint = dumped(out), Corpus(out).fingerprint
    prepare(write(tmp_path / "b.jsonl", pages(3)), "--append", "--deduplicate", "near", tokenizer=None)
    assert dumped(out) == old + pages(3) and Corpus(out).after(0).fingerprint == fingerprint
    assert cli("data", "verify", out).status == 0


def die_before_the_manifest(rank):
    put = ObjectStore.put
    ObjectStore.put = lambda store, name, content: (
        os.kill(os.getpid(), signal.SIGKILL) if name == "manifest.json" else put(store, name, content)
    )


@pytest.mark.slow
def test_a_killed_append_loses_nothing(prepare, cli, tmp_path):
    out, old = tmp_path / "out", pages(20)
    prepare(write(tmp_path / "a.jsonl", old))
    command = ("data", "prepare", "--out", out, "--append")
    first, second = write(tmp_path / "b.jsonl", pages(9, seed=1)), write(tmp_path / "c.jsonl", pages(3, seed=2))
    assert launch(*command, first, before=die_before_the_manifest).status == -signal.SIGKILL
    assert dumped(out) == old and cli("data", "verify", out).status == 0
    assert "to give it up remove" in cli(*command, second).err
    given_up = shutil.copytree(out, tmp_path / "given up")
    assert cli(*command, first).status == 0 and dumped(out) == old + pages(9, seed=1)
    (given_up / "unfinished.json").unlink()
    prepare(second, "--append", out=given_up)
    assert dumped(given_up) == old + pages(3, seed=2) and cli("data", "verify", given_up).status == 0


def test_text_that_would_not_fit_the_corpus_is_refused(prepare, cli, tmp_path):
    prepare(path := write(tmp_path / "a.jsonl", pages(5)))
    before = contents(tmp_path / "out")
    for flags, message in (
        (("--tokenizer", STORED / "3" / "corpus"), "another tokenizer"),
        (("--vocab-size", 500), "leave --vocab-size out"),
        (("--keep-special-tokens",), "without --keep-special-tokens"),
        (("--input", "id", "--target", "text"), "without --input and --target"),
    ):
        ended = cli("data", "prepare", path, "--out", tmp_path / "out", "--append", *flags)
        assert ended.status == 2 and message in ended.err and contents(tmp_path / "out") == before


@pytest.mark.parametrize("share_read", [0, 0.3, 1, 1.6])
def test_new_lanes_read_the_rest_of_the_epoch_and_all_the_new_text_once(share_read, prepare, tmp_path):
    prepare(write(tmp_path / "a.jsonl", pages(12, length=20)))
    prepare(write(tmp_path / "b.jsonl", pages(7, seed=1, length=20)), "--append")
    whole = Corpus(tmp_path / "out")
    old, new = (EpochLanes(each, split_of(each), 3, "order", 0, each.fingerprint) for each in (whole.after(0), whole))
    cursor = int(share_read * old.length)
    read = Counter(old.locate(lane, at, False).offset for lane in range(3) for at in range(cursor))
    deal = new.carried_over(DataPosition("", cursors=(cursor,) * 3, backward=(False,) * 3), whole.after(0))
    left = [new.epoch(at // len(new.text)).locate(at % len(new.text)).offset for at in offsets_in(deal.left.bounds)]
    epochs, times = int(np.ceil(share_read)), read + Counter(left)
    earlier = set(offsets_in(old.text.bounds))
    assert all(times[offset] == min(1, epochs) for offset in set(offsets_in(new.text.bounds)) - earlier)
    assert sum(times[offset] != epochs for offset in earlier) <= epochs * (len(old.text) % 3)
    assert deal.start == epochs * len(new.text)


@pytest.mark.slow
@pytest.mark.parametrize("names_a_set", [False, exhaustive(True)])
def test_a_run_goes_on_unchanged_until_an_amendment(names_a_set, prepare, cli, tmp_path):
    out, run, held = tmp_path / "out", tmp_path / "run", tmp_path / "held"
    prepare(write(tmp_path / "a.jsonl", documents()[:20]))
    prepare(write(tmp_path / "v.jsonl", documents()[20:22]), out=held)
    settings = ["train.steps=12", *[f"data.valid={held}"] * names_a_set]

    def train(folder, *more):
        return launch(*tiny("gpt", out, folder, *settings, *more)).ok().err

    def files_read(step):
        return {
            name
            for name in ("a.jsonl", "b.jsonl", "c.jsonl")
            if name in cli("data", "preview", run, "--step", step).out
        }

    train(tmp_path / "unbroken", "train.stop_at=6")
    train(run, "train.stop_at=2")
    prepare(write(tmp_path / "b.jsonl", pages(60)), "--append")
    prepare(write(tmp_path / "w.jsonl", pages(3, seed=5)), "--append", out=held)
    assert files_read(2) == {"a.jsonl"}
    assert "To take it up, add --amend" in train(run, "train.stop_at=4")
    train(run, "train.stop_at=6", "--amend", "data.take_up_appends=false")
    assert_same_run(run, tmp_path / "unbroken", tolerance=0)
    assert "appends was 0, now 1" in train(run, "train.stop_at=8", "--amend")
    prepare(write(tmp_path / "c.jsonl", pages(90, seed=1)), "--append")
    train(run, "train.stop_at=10")
    train(run, "--amend")
    assert [files_read(step) - {"a.jsonl"} for step in (6, 10)] == [set(), {"b.jsonl"}] and "c.jsonl" in files_read(11)
    launch("train", run / "config.yaml", f"out={tmp_path / 'afresh'}").ok()
    assert_same_run(tmp_path / "afresh", run, tolerance=0)
    assert len(history(run)) == 12 and json.loads(cli("status", run, "--json").out)["step"] == 12
