import json
import sys

import numpy as np
import pytest

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.objectives.words import WordSplitter
from maskwork.rows.packing import Text
from tests.checkpoint.published import make_tokenizer

DOCUMENTS = ["我们在北京大学学习语言。Python 是编程语言🙂", "今天 <|endoftext|>天气很好"]
WORDS = "我们 在 北京大学 学习 语言 。 Python 是 编程语言 🙂 今天 < | endoftext | > 天气 很 好"


@pytest.mark.parametrize("tokenizer", ["trained", "bytes"])
def test_words_are_the_segmenters_and_the_tokens_stay(tokenizer, tmp_path, cli):
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    make_tokenizer("GPT2").save_pretrained(tmp_path / "bytes")
    options = ("--vocab-size", 430) if tokenizer == "trained" else ("--tokenizer", tmp_path / "bytes")
    texts = {}
    for name, flags in (("words", ["--chinese-words"]), ("characters", [])):
        assert cli("data", "prepare", tmp_path / "text.jsonl", "--out", tmp_path / name, *options, *flags).status == 0
        corpus = Corpus(str(tmp_path / name))
        blocks = -(-corpus.manifest.tokens // corpus.manifest.block_tokens)
        texts[name] = Text.joined([corpus.block(number) for number in range(blocks)])
    spellings = ModelTokenizer(corpus.tokenizer).vocabulary.spellings
    words = {name: [word.decode() for word in WordSplitter(spellings)(text).spellings] for name, text in texts.items()}
    assert "".join(words["words"]) == WORDS.replace(" ", "") and words["characters"][:3] == ["我", "们", "在"]
    assert [word for word in words["words"] if not word.isascii()] == [w for w in WORDS.split() if not w.isascii()]
    assert np.array_equal(texts["words"].tokens, texts["characters"].tokens)


def test_without_the_segmenter_the_message_has_the_install_command(text_file, tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "rjieba", None)
    ended = cli("data", "prepare", text_file, "--out", tmp_path / "out", "--chinese-words")
    assert ended.status == 2 and "pip install '.[chinese]'" in ended.err and not (tmp_path / "out").exists()
