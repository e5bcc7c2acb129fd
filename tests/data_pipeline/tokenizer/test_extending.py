"""An extended tokenizer keeps the old ids, uses its new tokens, and opens in transformers."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from maskwork.data_pipeline.tokenizer.extending import extended_tokenizer
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from maskwork.errors import UserError
from tests.corpus import documents
from tests.data_pipeline.tokenizer.support import KINDS, foreign, sentencepiece_model, trained
from tests.journeys.support import json_lines, language_model


@pytest.mark.parametrize("kind", [*KINDS, "byte fallback"])
def test_old_ids_stay_and_the_new_text_gets_shorter(kind, tmp_path):
    if kind in KINDS:
        old = trained(kind)
    else:
        old = load_tokenizer(sentencepiece_model(tmp_path / "a.model", model_type="bpe", byte_fallback=True))
    new = Tokenizer.from_str(extended_tokenizer(old, foreign(), 80).to_str())
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert sorted(new.get_vocab().values()) == list(range(old.get_vocab_size() + 80))
    english = "The object Kellynch is a class."
    assert new.encode(english).ids == old.encode(english, add_special_tokens=False).ids

    text = " ".join(foreign(20, seed=1))
    before, after = (each.encode(text, add_special_tokens=False).ids for each in (old, new))
    if kind in ("byte-level", "byte fallback"):
        assert len(after) < len(before) / 3 and new.decode(after) == text
    else:  # They had one unknown token for a whole word, or for each character.
        assert "книга" in new.decode(after) and "книга" not in old.decode(before)
        assert len(after) < 0.5 * len(text)


def test_further_merges_are_those_that_longer_training_would_have_made():
    def bpe(size):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False))
        return tokenizer

    texts = documents()[:20]
    ours, theirs = extended_tokenizer(bpe(200), texts, 100), bpe(300)
    assert len(ours.get_vocab().keys() & theirs.get_vocab().keys()) >= 295  # Equal counts may come in another order.
    assert all([each.value for each in ours.model.tokenize(token)] == [token] for token in ours.get_vocab())


def test_a_text_that_gives_too_few_says_so(caplog):
    old = trained("byte-level")
    assert extended_tokenizer(old, ["книга книга"], 1000).get_vocab_size() < old.get_vocab_size() + 20
    assert "of the 1,000 new tokens" in caplog.text
    with pytest.raises(UserError, match="this is a WordLevel"):
        extended_tokenizer(Tokenizer(models.WordLevel({"a": 0}, "a")), ["a"], 1)


@pytest.mark.parametrize("architecture", ["Llama", "Roberta", "Bert", "T5"])
def test_the_command_writes_what_transformers_opens(architecture, cli, tmp_path):
    model = language_model(tmp_path / "model", architecture)
    text = json_lines(tmp_path / "text.jsonl", [{"text": each} for each in foreign()])
    ended = cli("data", "extend-tokenizer", model, text, "--add", 60, "--out", tmp_path / "extended", "--json")
    assert ended.status == 0, ended.err
    old, new = (transformers.AutoTokenizer.from_pretrained(each) for each in (model, tmp_path / "extended"))
    assert len(new) == len(old) + 60 and new.special_tokens_map == old.special_tokens_map
    assert dict(new("the ship", "sails north")) == dict(old("the ship", "sails north"))
    held_out = foreign()[19::20]
    for when, tokenizer in (("before", old), ("after", new)):
        ids = [index for each in held_out for index in tokenizer.encode(each, add_special_tokens=False)]
        assert json.loads(ended.out)["tokens_per_character"][when] == len(ids) / sum(map(len, held_out))
        assert json.loads(ended.out)["percent_unknown"][when] == 100 * ids.count(tokenizer.unk_token_id) / len(ids)
    assert cli("data", "extend-tokenizer", model, text, "--add", 1, "--out", tmp_path / "extended").status == 2
