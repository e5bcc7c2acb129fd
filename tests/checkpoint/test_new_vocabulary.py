"""A model continues with another tokenizer. What is expected comes from transformers' own model and tokenizers."""

import pytest
import torch
import transformers
import yaml

import maskwork
from maskwork.data_pipeline.tokenizer.adopting import adopted, token_sources
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer, parse_tokenizer
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from tests.checkpoint.published import make_tokenizer, publish
from tests.checkpoint.support import weights_of
from tests.data_pipeline.tokenizer.support import KINDS, foreign, sentencepiece_model, trained
from tests.journeys.support import json_lines, language_model
from tests.ranks import launch

UNTOUCHED = ("optimizer.lr=0", "train.steps=1", "train.valid_every=0", "batch.global_size=2", "data.seq_len=16")


@pytest.fixture
def text(tmp_path):
    return json_lines(tmp_path / "text.jsonl", [{"text": each} for each in foreign()])


def continued(model, text, out, *settings, **options):
    (recipe := out.with_suffix(".yaml")).write_text(yaml.safe_dump({"model.init_from": str(model)}))
    return launch(
        "train", recipe, f"data.train={text}", f"out={out}", *UNTOUCHED, "monitoring.port=0", *settings, **options
    )


def exported(run, kind):
    maskwork.load(run).export(folder := run.with_name("export"))
    return kind.from_pretrained(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)


def test_an_extended_model_gives_its_old_logits_and_new_rows_are_means(text, cli, tmp_path):
    model, extended = language_model(tmp_path / "model", "Llama", tie_word_embeddings=False), tmp_path / "extended"
    assert cli("data", "extend-tokenizer", model, text, "--add", 70, "--out", extended).status == 0
    continued(model, text, tmp_path / "run", f"data.tokenizer={extended}", "parallel.tensor=2", ranks=2).ok()
    old, old_tokenizer = (
        kind.from_pretrained(model) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    new, tokenizer = exported(tmp_path / "run", transformers.AutoModelForCausalLM)
    size, ids = len(old_tokenizer), old_tokenizer("the ship sails", return_tensors="pt").input_ids
    assert new.config.vocab_size == size + 70 and tokenizer("the ship sails").input_ids == ids[0].tolist()
    torch.testing.assert_close(new(ids).logits[..., :size], old(ids).logits)
    for index in range(size, size + 70):  # The old tokenizer has a token for each byte, and no merges.
        pieces = old_tokenizer.convert_tokens_to_ids(list(tokenizer.convert_ids_to_tokens(index)))
        for table in ("get_input_embeddings", "get_output_embeddings"):
            torch.testing.assert_close(
                getattr(new, table)().weight[index], getattr(old, table)().weight[pieces].mean(0)
            )


def test_a_smaller_tokenizer_of_another_kind_replaces_a_berts_and_the_run_resumes(text, tmp_path):
    theirs = transformers.BertTokenizer(vocab=trained("wordpiece").get_vocab())
    model, run = publish(tmp_path / "model", "Bert", "ForMaskedLM", theirs), tmp_path / "run"
    pieces = [(each, -2.0) for each in ("</s>", "<unk>", "<pad>", "▁", "▁the", "▁Assignment", "ing", *"книга.")]
    transformers.T5Tokenizer(vocab=[pieces[2], pieces[0], pieces[1], *pieces[3:]], extra_ids=0).save_pretrained(
        tmp_path / "small"
    )
    continued(model, text, run, f"data.tokenizer={tmp_path / 'small'}").ok()
    old, (new, tokenizer) = (
        transformers.AutoModelForMaskedLM.from_pretrained(model),
        exported(run, transformers.AutoModelForMaskedLM),
    )
    assert new.config.vocab_size == len(tokenizer) < 25 and new.config.pad_token_id == tokenizer.pad_token_id
    assert tokenizer.convert_ids_to_tokens(tokenizer("the").input_ids) == ["[CLS]", "▁the", "[SEP]"]
    longer = theirs.tokenize("assignment")
    expected = {"<pad>": ["[PAD]"], "<unk>": ["[UNK]"], "[MASK]": ["[MASK]"], "▁the": ["the"], "ing": ["##ing"]}
    for token, old_tokens in (expected | {"▁Assignment": longer}).items():
        index, rows = tokenizer.convert_tokens_to_ids(token), theirs.convert_tokens_to_ids(old_tokens)
        for read in (lambda each: each.get_input_embeddings().weight, lambda each: each.cls.predictions.bias):
            torch.testing.assert_close(read(new)[index], read(old)[rows].mean(0))

    assert "Resuming" in continued(model, text, run, f"data.tokenizer={tmp_path / 'small'}", "train.steps=2").ok().err
    refused = continued(model, text, run, f"data.tokenizer={model}", "train.steps=3")
    assert refused.status == 2 and "another tokenizer than this run has" in refused.err
    launch("train", run / "config.yaml", f"out={tmp_path / 'again'}").ok()
    assert torch.equal(weights_of(tmp_path / "again")["embedding.tokens"], new.get_input_embeddings().weight)


def test_tokens_that_the_old_tokenizer_cannot_spell_start_apart(text, cli, tmp_path):
    theirs = transformers.BertTokenizer(vocab=trained("wordpiece").get_vocab())
    model, extended = publish(tmp_path / "model", "Bert", "Model", theirs), tmp_path / "extended"
    (chinese := tmp_path / "chinese.txt").write_text("滚滚长江东逝水 the end\n" * 99)
    assert cli("data", "extend-tokenizer", model, chinese, "--add", 6, "--out", extended).status == 0
    started = continued(model, text, tmp_path / "run", f"data.tokenizer={extended}", "train.only=[embedding]").ok()
    assert "cannot spell 6 of" in started.err and "train.only freezes head." in started.err
    old, new = (weights_of(each)["embedding.tokens"] for each in (model, tmp_path / "run"))
    assert torch.equal(new[:-6], old) and torch.pdist(new[-6:]).min() > 0.01
    torch.testing.assert_close(new[-6:].mean(0), old[theirs.unk_token_id], atol=0.1, rtol=0)

    # Its bits per byte would be those of a few unknown tokens, and not of the text.
    masked = language_model(tmp_path / "masked", "Bert", tokenizer=theirs)
    for name, has_a_figure in ((masked, False), (tmp_path / "run", True)):
        scored = cli("evaluate", "lm", name, "--data", chinese, "objective.name=masked_diffusion", "--json")
        assert scored.status == 0 and ("bits_per_byte" in scored.out) == has_a_figure

    planned = cli("plan", f"model.init_from={model}", f"data.tokenizer={extended}", "--devices", 1, "--memory", "8GB")
    assert f"{planned.out.partition(' ')[0]} parameters" in started.err


def test_tokens_that_were_saved_into_the_models_folder_get_rows(text, tmp_path):
    model, tokenizer = language_model(tmp_path / "model", "GPT2"), make_tokenizer("GPT2")
    old, pieces = weights_of(model)["embedding.tokens"], tokenizer.encode("général")
    tokenizer.add_tokens(["général"])
    tokenizer.save_pretrained(model)
    with pytest.raises(maskwork.UserError, match="To give it rows for the others, train with"):
        maskwork.load(model).generate(["the"])
    continued(model, text, tmp_path / "run").ok()
    torch.testing.assert_close(
        weights_of(tmp_path / "run")["embedding.tokens"], torch.cat([old, old[pieces].mean(0)[None]])
    )


@pytest.mark.parametrize("old_kind", ["byte-level", "wordpiece", "unigram", "byte fallback"])
@pytest.mark.parametrize("new_kind", ["byte-level", "wordpiece", "unigram"])
def test_a_tokens_pieces_spell_it(old_kind, new_kind, tmp_path):
    """With its leading space, and with no other. Parts of characters count too, where the old tokenizer has bytes."""
    if old_kind in KINDS:
        old = ModelTokenizer(parse_tokenizer(trained(old_kind).to_str(), "old"))
    else:
        options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
        old = ModelTokenizer(load_tokenizer(sentencepiece_model(tmp_path / "a.model", **options)))
    given = KINDS[new_kind]()
    given.train_from_iterator(
        ["the unassignable objects are sequences, книга"] * 9, vocab_size=330, show_progress=False
    )
    new = adopted(old, ModelTokenizer(parse_tokenizer(given.to_str(), "new")))
    pieces, has_bytes = token_sources(old, new).pieces, old_kind.startswith("byte")
    compared = 0
    for index in new.vocabulary.ordinary.tolist():
        spelling = new.vocabulary.spellings[index]
        if has_bytes or (spelling.strip().isalpha() and spelling.islower() and b"z" not in spelling):
            assert b"".join(old.vocabulary.spellings[piece] for piece in pieces[index]) == spelling
            compared += len(pieces[index]) > 1
    assert compared
