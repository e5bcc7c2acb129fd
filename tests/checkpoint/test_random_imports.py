"""Whatever options a model has, it gives the ids and logits of transformers, here and exported, or it is refused."""

import dataclasses
import random

import numpy as np
import pytest
import torch
import transformers

from maskwork.batch import Example, Tokens
from maskwork.checkpoint.exporting import export_model
from maskwork.collation import collate
from maskwork.data_pipeline.tokenizer.encoding import encode
from maskwork.errors import UserError
from maskwork.models import ForwardContext
from maskwork.parity.hf_reference import HFReference
from maskwork.rows import row_format
from maskwork.runs.models import open_model
from tests.checkpoint.published import DECODERS, LLAMA_3, SIZES, WITH_EXPERTS, make_tokenizer, publish
from tests.models.support import loaded

DRAWS = 20
TEXTS = ("The Ship <mark> sails  rivers. <extra_id_0> [MASK] <mask>", "naïve <pad> crew<|endoftext|> newword 长江")
ACTIVATIONS = ["relu", "gelu_new", "gelu_fast", "gelu_python", "gelu_pytorch_tanh", "silu"]
KINDS = {
    "Bert": ["Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification", "ForQuestionAnswering"],
    "DistilBert": ["Model", "ForMaskedLM", "ForSequenceClassification", "ForQuestionAnswering"],
    "GPT2": ["LMHeadModel", "ForSequenceClassification"],
    "T5": ["ForConditionalGeneration"],
    "XLNet": ["Model", "LMHeadModel", "ForSequenceClassification", "ForQuestionAnsweringSimple"],
}
KINDS |= {"Roberta": KINDS["DistilBert"], "XLMRoberta": KINDS["DistilBert"], "MT5": KINDS["T5"]}
KINDS |= {"ModernBert": KINDS["DistilBert"], "Electra": KINDS["DistilBert"]}
KINDS |= dict.fromkeys(DECODERS, ("Model", "ForCausalLM", "ForCausalLM", "ForSequenceClassification"))
KINDS |= {"Mixtral": KINDS["Llama"], "Qwen3Moe": KINDS["Llama"], "Olmoe": ("Model", "ForCausalLM")}
KINDS |= {"EuroBert": ("Model", "ForMaskedLM", "ForSequenceClassification")}
KINDS |= {"Gemma3": ("TextModel", "ForCausalLM", "TextForSequenceClassification")}
# Values to try. Every other switch and rate of transformers' class is found by its type.
VALUES = {
    **dict.fromkeys(("hidden_act", "activation", "activation_function", "ff_activation"), ACTIVATIONS),
    **dict.fromkeys(("num_attention_heads", "n_heads", "n_head", "num_heads"), (1, 4)),
    **dict.fromkeys(("num_hidden_layers", "n_layers", "n_layer", "num_layers", "num_decoder_layers"), (1, 3)),
    **dict.fromkeys(("n_inner", "mem_len", "reuse_len"), (100, 120)),
    "max_position_embeddings": [400, 420],  # RoBERTa's start after its padding token, which may be the last.
    "d_kv": [6, 10],
    "type_vocab_size": [3, 6],
    "feed_forward_proj": ["gelu", "gelu_new", "gated-gelu", "gated-relu", "gated-silu"],
    "relative_attention_num_buckets": [8, 16],
    "relative_attention_max_distance": [20, 40],
    **dict.fromkeys(("hidden_activation", "classifier_activation"), ("gelu_python", "silu")),
    "num_key_value_heads": [1],
    "head_dim": [8, 12],
    "num_experts_per_tok": [1, 4],
    "moe_intermediate_size": [5, 24],
    "decoder_sparse_step": [2],
    "mlp_only_layers": [[0], [1, 7]],
    "clip_qkv": [0.5],
    "attn_type": ["uni"],
    "clamp_len": [0, 3],
    "summary_type": ["first", "mean"],
    "summary_activation": ["gelu"],
    "problem_type": ["regression", "multi_label_classification"],
}
LINEAR = {"rope_type": "linear", "factor": 2.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
# Options that only mean something together, or that the classes read without declaring them.
GROUPS = {
    "ModernBert": [
        [{"classifier_pooling": "mean"}],
        [{"local_attention": 3}, {"local_attention": 20}],
        [{"hidden_activation": "silu", "classifier_activation": "silu"}],
        [{"global_attn_every_n_layers": 1}, {"layer_types": ["sliding_attention"] * 2, "num_hidden_layers": 2}],
        [{"global_rope_theta": 30.0, "local_rope_theta": 7.0}],
    ],
    **{
        architecture: [
            [{"is_causal": False}],
            [{"rope_theta": 30.0}, {"rope_scaling": LLAMA_3}, {"rope_scaling": LINEAR}],
        ]
        for architecture in (*DECODERS, *WITH_EXPERTS)
    },
}
GROUPS["Mistral"] += [[{"sliding_window": 5}, {"sliding_window": None}]]
GROUPS["Mixtral"] = GROUPS["Mistral"]
GROUPS["Qwen3Moe"] += [[WINDOW, WINDOW | {"max_window_layers": 1}, {"sliding_window": 5}]]
GROUPS["EuroBert"] = GROUPS["Llama"][1:]
GROUPS["Gemma3"] = [[{"rope_theta": 30.0, "rope_local_base_freq": 7.0}, {"rope_scaling": LINEAR}]]
GROUPS["Gemma3"] += [[{"layer_types": None, "sliding_window_pattern": 2}]]
for qwen in ("Qwen2", "Qwen3"):
    GROUPS[qwen] += [[WINDOW | {"max_window_layers": 0}, WINDOW | {"max_window_layers": 1}, {"sliding_window": 5}]]
TOKENIZER_VALUES = {
    **dict.fromkeys(("do_lower_case", "strip_accents", "tokenize_chinese_chars", "keep_accents"), (False, True)),
    **dict.fromkeys(("add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens"), (False, True)),
    "padding_side": ["left", "right"],
    "model_input_names": [["input_ids", "attention_mask"]],
}


def draw_options(rng, architecture):
    choices = {}
    for field in dataclasses.fields(getattr(transformers, architecture + KINDS[architecture][0]).config_class):
        if field.name in VALUES:
            choices[field.name] = VALUES[field.name]
        elif isinstance(field.default, bool) and field.name != "return_dict":
            choices[field.name] = [not field.default]
        elif isinstance(field.default, float):
            choices[field.name] = [0.03, 0.2]
    rate = 0.1 if architecture == "ModernBert" else 0.2  # So many of its switches are refused.
    options = {key: rng.choice(values) for key, values in choices.items() if rng.random() < rate}
    for group in GROUPS.get(architecture, ()):
        options |= rng.choice(group) if rng.random() < 0.5 else {}
    if "num_key_value_heads" in SIZES[architecture] and options.get("num_attention_heads") == 1:
        options["num_key_value_heads"] = 1
    if architecture == "Gemma3" and "num_hidden_layers" in options:
        options["layer_types"] = None
    if options.get("feed_forward_proj", "").startswith("gated") and rng.random() < 0.8:
        options["tie_word_embeddings"] = False
    if options.get("add_cross_attention"):
        options["is_decoder"] = True
    return options | ({"an_option_of_next_year": 3} if rng.random() < 0.05 else {})


def draw_tokenizer(rng, architecture):
    options = {key: rng.choice(values) for key, values in TOKENIZER_VALUES.items() if rng.random() < 0.25}
    tokenizer = make_tokenizer(architecture, **options)
    tokenizer.add_tokens(["<mark>", "newword"][: rng.randrange(3)], special_tokens=rng.random() < 0.5)
    if not architecture.endswith("T5"):
        roles = [role for role in ("bos", "eos", "pad") if rng.random() < 0.3]
        tokenizer.add_special_tokens({f"{role}_token": f"<own_{role}>" for role in roles})
    return tokenizer


def assert_computes_the_same(saved, folder, row):
    """Our model against transformers' reading of `folder`."""
    config, length = saved.config, len(row.tokens.ids)
    targets, tokens, decoder = np.arange(length), row.tokens, None
    if config.head != "lm":
        targets = np.array([row.summary] if config.head == "classify" else [0, 0])
    elif config.family == "t5":
        decoder = Tokens(tokens.ids, rank=targets)
    elif config.family == "xlnet":
        targets, tokens = targets[-1:], dataclasses.replace(tokens, rank=(targets == length - 1).astype(np.int32))
    batch = collate([Example(tokens, targets, np.zeros_like(targets), decoder=decoder)], 0)
    expected, _ = HFReference(folder, config).predict(batch)
    torch.testing.assert_close(loaded(saved).predict(ForwardContext(batch)), expected, atol=3e-4, rtol=3e-4)


def outputs_in_transformers(folder, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = kind.from_pretrained(folder, experts_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]
    inputs = tokenizer(*TEXTS, return_tensors="pt")
    decoder = {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    settings = {
        "special tokens": (tokenizer.special_tokens_map, sorted(tokenizer.all_special_ids), tokenizer.padding_side),
        "offsets": tokenizer(*TEXTS, return_offsets_mapping=True)["offset_mapping"],
        "ids": [getattr(model.config, f"{role}_token_id", None) for role in ("bos", "eos", "pad")],
        "generation": model.generation_config.to_diff_dict() if model.can_generate() else None,
        "problem": (model.config.problem_type, model.config.id2label) if "Classification" in kind.__name__ else None,
    }
    return settings, dict(inputs) | {"output": model(**inputs, **decoder)[0]}


@pytest.mark.parametrize(
    "architecture",
    # These add only a few lines to another's adapter.
    [
        pytest.param(
            name, marks=[pytest.mark.slow] if name in ("XLMRoberta", "MT5", "Electra", "Mistral", *WITH_EXPERTS) else []
        )
        for name in SIZES
    ],
)
@torch.no_grad()
def test_equal_logits_and_ids_or_a_refusal_by_name(architecture, tmp_path, caplog):
    accepted = 0
    for draw in range(DRAWS):
        rng = random.Random(f"{architecture} {draw}")
        kind, options = rng.choice(KINDS[architecture]), draw_options(rng, architecture)
        print(draw, kind, options)
        source = publish(tmp_path / str(draw), architecture, kind, draw_tokenizer(rng, architecture), **options)
        try:
            saved = open_model(source)
            export_model(saved, tmp_path / f"{draw}-export")
        except UserError as error:
            derived = ("dense_act_fn='silu'", "differs from", "has the template")
            assert any(name in str(error) for name in (*options, *derived)), error
            continue
        accepted += 1
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        for texts in (TEXTS[:1], TEXTS):
            row = row_format(saved.config, saved.tokenizer.vocabulary).lay_out(*encode(saved.tokenizer.backend, texts))
            expected = tokenizer(*texts)
            assert row.tokens.ids.tolist() == expected["input_ids"]
            assert row.tokens.segment.tolist() == expected.get("token_type_ids", [0] * len(row.tokens.ids))
        assert_computes_the_same(saved, source, row)
        hf_class = getattr(transformers, architecture + kind)
        before, after = (outputs_in_transformers(folder, hf_class) for folder in (source, tmp_path / f"{draw}-export"))
        assert after[0] == before[0]
        torch.testing.assert_close(after[1], before[1], atol=1e-5, rtol=1e-5)
    assert DRAWS // 4 <= accepted < DRAWS
    assert "AutoTokenizer splits" not in caplog.text
