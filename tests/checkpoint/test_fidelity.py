"""Nothing of an imported model is lost or replaced in silence."""

import json
import pickle
import random
import shutil

import h5py
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import maskwork
from maskwork.config import read_settings
from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer, parse_tokenizer, same_ids
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.data_pipeline.tokenizer.vocabulary import vocabulary_of
from maskwork.errors import UserError
from maskwork.inference.loading import load_runner
from maskwork.io.files import read_json
from maskwork.rows import row_format
from maskwork.runs.models import open_model
from tests.checkpoint.published import DECODERS, make_tokenizer, publish
from tests.checkpoint.support import edit_config, edit_weights, weights_of
from tests.ranks import launch
from tests.recipes import settings_of

ONE_STEP = ("train.steps=1", "batch.global_size=2", "data.seq_len=16", "monitoring.port=0")


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def written_by_transformers(folder, auto, prompt):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), auto.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
    ids = model.generate(**inputs, max_new_tokens=8)[0, start:].tolist()
    return ids, tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("architecture", "kind", "copy", "original"),
    [
        ("GPT2", "LMHeadModel", "lm_head.weight", "transformer.wte.weight"),
        ("Bert", "ForMaskedLM", "cls.predictions.decoder.weight", "bert.embeddings.word_embeddings.weight"),
        ("Bert", "ForMaskedLM", "cls.predictions.decoder.bias", "cls.predictions.bias"),
        ("DistilBert", "ForMaskedLM", "vocab_projector.weight", "distilbert.embeddings.word_embeddings.weight"),
        ("Roberta", "ForMaskedLM", "lm_head.decoder.bias", "lm_head.bias"),
        ("ModernBert", "ForMaskedLM", "decoder.weight", "model.embeddings.tok_embeddings.weight"),
        ("XLNet", "LMHeadModel", "lm_loss.weight", "transformer.word_embedding.weight"),
        ("T5", "ForConditionalGeneration", "lm_head.weight", "shared.weight"),
        ("T5", "ForConditionalGeneration", "decoder.embed_tokens.weight", "shared.weight"),
    ],
)
def test_a_tied_tensor_must_equal_its_original(architecture, kind, copy, original, tmp_path):
    before = weights_of(publish(tmp_path, architecture, kind))
    edit_weights(tmp_path, lambda state: state | {copy: state[original].clone()})
    torch.testing.assert_close(weights_of(tmp_path), before, atol=0, rtol=0)
    edit_weights(tmp_path, lambda state: state | {copy: state[original] + 1e-3})
    with pytest.raises(UserError, match=f"{copy} differs from {original}"):
        open_model(tmp_path)


def with_tensor(name, value):
    return lambda folder: edit_weights(folder, lambda state: state | {name: value})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_config(folder, is_causal=True), "not supported here: is_causal"),
        (lambda folder: edit_config(folder, quantization_config={}), "not supported here: quantization_config"),
        (lambda folder: edit_config(folder, auto_map={"AutoModel": "own.Model"}), "not supported here: auto_map"),
        (lambda folder: edit_config(folder, pruned_heads={"0": [1]}), "pruned_heads"),
        (lambda folder: edit_config(folder, decoder_start_token_id=2), "decoder_start_token_id=2"),
        (lambda folder: edit_json(folder / "generation_config.json", decoder_start_token_id=2), "start_token_id=2"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", auto_map={}), "code of its own"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", tokenizer_class="ByT5Tokenizer"), "ByT5Tokenizer"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "PEFT adapter"),
        (with_tensor("crf.transitions", torch.ones(2)), "does not: crf.transitions"),
        (with_tensor("encoder.block.0.layer.0.SelfAttention.q.bias", torch.ones(8)), "does not: encoder.block.0"),
        (with_tensor("encoder.final_layer_norm.gamma", torch.ones(16)), "final_layer_norm.weight twice"),
        (with_tensor("encoder.final_layer_norm.weight", torch.ones(16, dtype=torch.int8)), "torch.int8"),
    ],
    ids=range(13),
)
def test_what_cannot_be_honoured_is_refused_by_name(spoil, message, tmp_path):
    spoil(publish(tmp_path / "model", "T5", "ForConditionalGeneration"))
    with pytest.raises(UserError, match=message):
        maskwork.load(tmp_path / "model").export(tmp_path / "out")


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("Llama", {"tie_word_embeddings": True}, "lm_head.weight differs from model.embed_tokens.weight"),
        ("Llama", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_type='dynamic'"),
        ("Llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ("GPT2", {"hidden_size": 32}, "not supported here: hidden_size=32"),
        ("Llama", {"sliding_window": 4}, "not supported here: sliding_window"),
        ("Qwen2", {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ("Qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("ModernBert", {"rope_parameters": {"full_attention": {"rope_type": "longrope"}}}, "rope_type='longrope'"),
        ("ModernBert", {"rope_parameters": None, "local_rope_theta": None}, "local_rope_theta of null"),
        ("Roberta", {"pad_token_id": None}, "pad_token_id"),
    ],
    ids=range(10),
)
def test_positions_and_windows_that_cannot_be_honoured_are_refused(architecture, changes, message, tmp_path):
    edit_config(publish(tmp_path, architecture, "ForCausalLM" if architecture in DECODERS else "Model"), **changes)
    with pytest.raises(UserError, match=message):
        open_model(tmp_path)


def test_markers_are_tokens_in_a_prompt_and_text_in_a_corpus(tmp_path, cli):
    tokenizer = make_tokenizer("T5")
    tokenizer.add_tokens(["<note>"], special_tokens=True)
    model, text = publish(tmp_path / "model", "T5", "ForConditionalGeneration", tokenizer), "a <note> crew <extra_id_1>"
    (tmp_path / "line.txt").write_text(text)
    assert cli("embed", model, "--input", tmp_path / "line.txt", "--out", tmp_path / "out.hdf5").status == 0
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert json.loads(file["0"].attrs["tokens"]) == ["▁a", "<note>", "▁crew", "<extra_id_1>", "</s>"]
    _, expected = written_by_transformers(model, transformers.AutoModelForSeq2SeqLM, text)
    assert maskwork.load(model).generate([text], max_new_tokens=8) == [expected]

    ours, pieces = ModelTokenizer.load(model), [Piece(text + "</s>", True)]
    corpus = TextTokenizer(ours.backend)
    tokens = corpus.assemble(pieces, corpus.tokenize(pieces)).tokens
    assert set(tokens.tolist()) & ours.vocabulary.special <= {tokenizer.unk_token_id}
    assert ours.backend.encode(text).ids == tokenizer.encode(text, add_special_tokens=False)


def test_a_models_own_tokens_and_generation_settings_survive_a_run_and_its_export(text_file, tmp_path, caplog):
    tokenizer = make_tokenizer("GPT2", bos_token="<go>", eos_token="<halt>", pad_token="<fill>", add_bos_token=True)
    tokenizer.chat_template = "{{ messages[0].content }}"
    source = publish(tmp_path / "source", "GPT2", "LMHeadModel", tokenizer)
    ids, _ = written_by_transformers(source, transformers.AutoModelForCausalLM, "the ship")
    edit_json(source / "generation_config.json", eos_token_id=[ids[2], tokenizer.eos_token_id])
    shorter, expected = written_by_transformers(source, transformers.AutoModelForCausalLM, "the ship")
    edit_json(source / "generation_config.json", repetition_penalty=1.3)
    assert len(shorter) <= 3 and maskwork.load(source).generate(["the ship"], max_new_tokens=8) == [expected]
    assert "Not applying these generation settings" in caplog.text and "repetition_penalty=1.3." in caplog.text

    start = (f"model.init_from={source}", f"data.train={text_file}", f"out={tmp_path / 'run'}")
    launch("train", "gpt-tiny", *start, *ONE_STEP).ok()
    moved = source.rename(tmp_path / "moved")
    assert open_model(tmp_path / "run").tokenizer.vocabulary.named["eos"] == tokenizer.eos_token_id
    for model in (moved, tmp_path / "run"):
        maskwork.load(model).export(out := tmp_path / f"{model.name}-export")
        exported, config = transformers.AutoTokenizer.from_pretrained(out), read_json(out / "config.json")
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            assert getattr(exported, key) == config[key] == getattr(tokenizer, key)
        assert exported("a <halt>") == tokenizer("a <halt>") and exported.chat_template == tokenizer.chat_template
        assert read_json(out / "generation_config.json") == read_json(moved / "generation_config.json")


def test_any_token_that_ends_a_document_will_do(tmp_path):
    for architecture, options, end in (("GPT2", {"eos_token": "<halt>"}, "<halt>"), ("Bert", {}, "[SEP]")):
        make_tokenizer(architecture, **options).save_pretrained(tmp_path / architecture)
        stored = parse_tokenizer(load_tokenizer(tmp_path / architecture / "tokenizer.json").to_str(), "a corpus")
        assert vocabulary_of(stored).need("eos", "A test") == stored.token_to_id(end)


def test_a_tokenizer_that_names_no_end_is_told_it_by_either_configuration(tmp_path):
    tokenizer = make_tokenizer("GPT2", eos_token="<halt>", bos_token="<go>", unk_token="<halt>")
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<halt>"}')
    assert vocabulary_of(load_tokenizer(tmp_path)).named["eos"] == tokenizer.eos_token_id
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    transformers.GPT2Config(eos_token_id=tokenizer.bos_token_id).save_pretrained(tmp_path)
    assert vocabulary_of(load_tokenizer(tmp_path)).named["eos"] == tokenizer.bos_token_id


def test_a_pair_is_refused_by_a_model_with_one_token_type(tmp_path):
    saved = open_model(publish(tmp_path, "Bert", "Model", type_vocab_size=1))
    with pytest.raises(UserError, match="needs 2 token types, but the model has 1"):
        row_format(saved.config, saved.tokenizer.vocabulary).lay_out(
            *encode(saved.tokenizer.backend, ["a ship", "a crew"])
        )


def test_scores_that_are_not_a_choice_of_one_class_are_not_read_as_one(tmp_path):
    publish(tmp_path, "Bert", "ForSequenceClassification", problem_type="multi_label_classification")
    with pytest.raises(UserError, match="problem_type='multi_label_classification'"):
        load_runner(open_model(tmp_path), torch.device("cpu"))


def test_tokenizers_of_one_vocabulary_may_give_other_ids():
    plain, spaced = (make_tokenizer("GPT2", add_prefix_space=flag).backend_tokenizer for flag in (False, True))
    assert same_ids(plain, Tokenizer.from_str(plain.to_str())) and not same_ids(plain, spaced)


def test_another_rank_gets_the_whole_tokenizer(tmp_path):
    tokenizer = make_tokenizer("GPT2", eos_token="<halt>", split_special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    ours = pickle.loads(pickle.dumps(ModelTokenizer.load(tmp_path)))
    assert ours.vocabulary.named["eos"] == tokenizer.eos_token_id
    assert ours.backend.encode("<halt>").ids == tokenizer.encode("<halt>") != [tokenizer.eos_token_id]


def test_spaces_are_cleaned_up_as_in_transformers(tmp_path):
    tokenizer = make_tokenizer("T5", clean_up_tokenization_spaces=True)
    tokenizer.save_pretrained(tmp_path)
    ids = tokenizer.encode("the ship . a crew")
    assert ModelTokenizer.load(tmp_path).decode(ids) == tokenizer.decode(ids, skip_special_tokens=True)
    assert "ship." in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("architecture", "kind", "exported_as"),
    [
        ("Bert", "ForTokenClassification", "BertModel"),
        ("Bert", "ForMultipleChoice", "BertModel"),  # It has a pooler, as older token classifiers do.
        ("DistilBert", "ForTokenClassification", "DistilBertModel"),
        ("Roberta", "ForMultipleChoice", "RobertaModel"),
        ("ModernBert", "ForTokenClassification", "ModernBertModel"),
        ("Llama", "ForQuestionAnswering", "LlamaModel"),
        ("Qwen3", "ForTokenClassification", "Qwen3Model"),
        ("XLNet", "ForMultipleChoice", "XLNetModel"),
        ("GPT2", "ForTokenClassification", "GPT2LMHeadModel"),
    ],
)
def test_no_other_head_becomes_a_classifier_of_texts(architecture, kind, exported_as, tmp_path, caplog):
    publish(tmp_path / "model", architecture, kind, id2label={0: "O", 1: "B-SHIP"})
    maskwork.load(tmp_path / "model").export(tmp_path / "out")
    config = read_json(tmp_path / "out" / "config.json")
    assert config["architectures"] == [exported_as] and "id2label" not in config
    assert "Leaving out a head" in caplog.text


def test_a_token_classifier_is_a_start_for_fine_tuning(tmp_path):
    model = publish(tmp_path / "model", "Bert", "ForTokenClassification")
    (data := tmp_path / "data.csv").write_text("text,label\nthe ship,sea\nthe river,land\n")
    ended = launch(
        "finetune", "classify", model, "--train", data, "--valid", data, "--out", tmp_path / "run", *ONE_STEP
    )
    assert "starting random: pooler.weight, pooler.bias, task.classes.weight" in ended.ok().err


def test_only_a_presets_shape_gives_way(tmp_path):
    start = (f"model.init_from={publish(tmp_path / 'model', 'GPT2', 'LMHeadModel')}", "data.train=text", "out=run")

    def resolved(source, *overrides):
        return settings_of(read_settings(source, [*start, "data.seq_len=64", *overrides])).model

    assert (resolved("gpt-tiny").layers, resolved("gpt-tiny").width) == (2, 16)
    agreeing = resolved("gpt-tiny", "model.layers=2", "model.positions=256", "model.init_std=0.5", "model.dropout=0")
    assert (agreeing.positions, agreeing.init_std, agreeing.dropout) == (256, 0.5, 0)
    assert resolved({"model": agreeing.model_dump(mode="json")}).model_dump() == agreeing.model_dump()
    for source, *overrides in (
        ("gpt-tiny", "model.layers=9"),
        ("gpt-tiny", "model.layers=4"),  # The preset's own value, but the user's word.
        ({"model": {"layers": 9}},),
    ):
        with pytest.raises(UserError, match=r"model\.layers is \d, but .* has 2"):
            resolved(source, *overrides)
    for override in ("model.positions=100", "model.activation=relu", "model.vocab_size=9"):
        with pytest.raises(UserError, match=f"leave out {override.partition('=')[0]}"):
            resolved("gpt-tiny", override)


def test_a_vocabulary_alone_is_read_as_transformers_reads_it(tmp_path, caplog):
    model = publish(tmp_path / "model", "Bert", "Model")
    tokens = make_tokenizer("Bert").get_vocab()
    (model / "vocab.txt").write_text("".join(f"{token}\n" for token in [*sorted(tokens, key=tokens.get), "A"]))
    for file in model.glob("tokenizer*"):
        file.unlink()
    expected = transformers.AutoTokenizer.from_pretrained(model).encode("Ship", add_special_tokens=False)
    assert load_tokenizer(model).encode("Ship").ids == expected == [tokens["ship"]] and "has capitals" in caplog.text
    shutil.move(model / "config.json", tmp_path)
    assert load_tokenizer(model).encode("Ship").ids == [tokens["Ship"]]


def test_t5_fills_in_its_sentinels(hub):
    model = maskwork.load(hub("google-t5/t5-small"))
    assert model.generate(["The <extra_id_0> walks in <extra_id_1> park"])[0].strip() == "park offers the park."


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_input_is_cut_at_the_tokenizers_side(side, tmp_path, cli):
    kind, tokenizer = "ForSequenceClassification", make_tokenizer("Bert", truncation_side=side)
    folder = publish(tmp_path / "model", "Bert", kind, tokenizer, num_labels=9, initializer_range=1.0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    words = sorted(word for word in tokenizer.vocab if word.isalpha())
    texts = [" ".join(random.Random(seed).choices(words, k=9)) for seed in range(40)]
    labels = model(**tokenizer(texts, truncation=True, max_length=5, return_tensors="pt")).logits.argmax(1).tolist()
    rows = "".join(f"{text},{label}\n" for text, label in zip(texts, labels, strict=True))
    (data := tmp_path / "data.csv").write_text(f"text,label\n{rows}")
    ended = cli("evaluate", "classify", folder, "--data", data, "data.seq_len=5", "--json")
    assert len(set(labels)) > 1 and json.loads(ended.out)["accuracy"] == 100
    assert "reading each number as a class: 0 is LABEL_0, 1 is LABEL_1" in ended.err


def test_the_names_that_wrappers_give_to_tensors_are_understood(tmp_path):
    before = weights_of(publish(tmp_path, "GPT2", "LMHeadModel"))
    for prefix in ("_orig_mod.", "module."):
        edit_weights(tmp_path, lambda state, prefix=prefix: {prefix + name: x for name, x in state.items()})
        torch.testing.assert_close(weights_of(tmp_path), before, atol=0, rtol=0)
    edit_weights(tmp_path, lambda state: {f"net.{name}": x for name, x in state.items()})
    with pytest.raises(UserError, match=r"lacks .* It has others, such as net\."):
        weights_of(tmp_path)
