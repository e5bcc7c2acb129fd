"""A tokenizer opens from the files that its trainer saves, and each token is spelled as it decodes."""

import numpy as np
import pytest
import sentencepiece
import transformers

from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer import published
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from maskwork.data_pipeline.tokenizer.vocabulary import vocabulary_of
from maskwork.errors import UserError
from maskwork.rows.packing import WORD
from tests.corpus import documents
from tests.data_pipeline.tokenizer.support import KINDS, sentencepiece_model, trained
from tests.journeys.support import language_model

TEXT = "le général préfère книги, the  class\nis a name"


@pytest.mark.parametrize("kind", ["byte-level", "characters"])
@pytest.mark.parametrize(("prefix", "named"), [(None, ""), (None, "merges.txt"), ("own", "own-vocab.json")])
def test_vocab_and_merges_alone(kind, prefix, named, tmp_path):
    theirs = KINDS[kind]()
    theirs.train_from_iterator(documents()[:12], 400, special_tokens=["<unk>", "</s>"], show_progress=False)
    theirs.save_model(str(tmp_path), prefix)
    ours = load_tokenizer(tmp_path / named)
    assert ours.encode(TEXT).ids == theirs.encode(TEXT).ids
    assert (vocabulary_of(ours).special, vocabulary_of(ours).named["eos"]) == ({0, 1}, 1)


def test_what_is_missing_is_named(tmp_path):
    (tmp_path / "own.model").write_text("nothing")
    with pytest.raises(UserError, match=r"To use own\.model, name that file"):
        load_tokenizer(tmp_path)
    with pytest.raises(UserError, match="is not a SentencePiece model"):
        load_tokenizer(tmp_path / "own.model")
    (tmp_path / "vocab.json").write_text("{}")
    with pytest.raises(UserError, match=r"merges\.txt is missing"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "options", [{}, {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}]
)
def test_a_sentencepiece_file_gives_sentencepieces_ids_and_whole_words(model_type, options, tmp_path):
    file = sentencepiece_model(tmp_path / "own.model", model_type=model_type, **options)
    ours, theirs = load_tokenizer(file), sentencepiece.SentencePieceProcessor(model_file=str(file))
    for text in (TEXT, f"  {TEXT} ", *documents()[20:23]):
        assert ours.encode(text).ids == theirs.encode(text)
    marker, pieces = TextTokenizer(ours), [Piece("le général préfère книги", opens=True)]
    assert np.count_nonzero(marker.assemble(pieces, marker.tokenize(pieces)).starts & WORD) == 4


@pytest.mark.parametrize("kind", KINDS)
def test_spellings_are_what_the_tokens_decode_to(kind):
    tokenizer = trained(kind)
    ids = tokenizer.encode("the object is unassignable", add_special_tokens=False).ids
    spelled = b"".join(vocabulary_of(tokenizer).spellings[index] for index in ids).decode()
    assert spelled.strip() == tokenizer.decode(ids) == "the object is unassignable"


def test_a_published_tokenizer_is_converted_once_until_a_file_changes(tmp_path, model_cache, monkeypatch):
    folder, calls, convert = language_model(tmp_path / "model", "Bert"), [], published._converted
    monkeypatch.setattr(published, "_converted", lambda *given: calls.append(given) or convert(*given))
    first, second = (published.load_published(folder) for _ in range(2))
    assert len(calls) == 1 and first[1] == second[1] == convert(*calls[0])[1]
    assert second[0].to_str() == convert(*calls[0])[0].to_str()
    for length in range(10, 20):
        transformers.AutoTokenizer.from_pretrained(folder, model_max_length=length).save_pretrained(folder)
        assert published.load_published(folder)[1].tokenizer_config["model_max_length"] == length
    assert len(list(model_cache.with_name("tokenizers").iterdir())) == 8
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))  # Nothing can be written there.
    assert published.load_published(folder)[0].to_str() == first[0].to_str()
