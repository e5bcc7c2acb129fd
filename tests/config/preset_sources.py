"""What the presets' sources say, in the sources' own terms. Nothing here is read from a preset."""

import transformers as hf


def _bert(layers, width, vocabulary=30522, **others):
    shape = {"hidden_size": width, "num_attention_heads": width // 64, "intermediate_size": 4 * width}
    return hf.BertForPreTraining, {"num_hidden_layers": layers, "vocab_size": vocabulary, **shape, **others}


def _xlnet(layers, width):
    return hf.XLNetLMHeadModel, {"n_layer": layers, "d_model": width, "n_head": width // 64, "d_inner": 4 * width}


def _gpt2(layers, width):
    return hf.GPT2LMHeadModel, {"n_layer": layers, "n_embd": width, "n_head": width // 64}


def _t5(layers, width, heads, ffn, **others):
    shape = {"num_layers": layers, "d_model": width, "num_heads": heads, "d_ff": ffn}
    return hf.T5ForConditionalGeneration, shape | others


def _decoder(kind, layers, width, heads, ffn, **others):
    shape = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads, "intermediate_size": ffn}
    return kind, shape | others


def _llama(*shape, kv_heads, vocabulary, tied=True):
    others = {"num_key_value_heads": kv_heads, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    return _decoder(hf.LlamaForCausalLM, *shape, **others)


# The released models, as transformers builds them. What is left out is transformers' default.
SHAPES = {
    "bert-base": _bert(12, 768),
    "bert-large": _bert(24, 1024),
    "unilm-base": _bert(12, 768, 28996, type_vocab_size=6),
    "unilm-large": _bert(24, 1024, 28996, type_vocab_size=6),
    "unilm2-base": (hf.BertForMaskedLM, {"type_vocab_size": 6}),
    "electra-base": (hf.ElectraForPreTraining, _bert(12, 768, embedding_size=768)[1]),
    "xlnet-base": _xlnet(12, 768),
    "xlnet-large": _xlnet(24, 1024),
    "gpt-small": _gpt2(12, 768),
    "gpt-medium": _gpt2(24, 1024),
    "gpt-large": _gpt2(36, 1280),
    "gpt-xl": _gpt2(48, 1600),
    "t5-small": _t5(6, 512, 8, 2048),
    "t5-base": _t5(12, 768, 12, 3072),
    "t5-large": _t5(24, 1024, 16, 4096),
    "t5-3b": _t5(24, 1024, 32, 16384, d_kv=128),
    "t5-11b": _t5(24, 1024, 128, 65536, d_kv=128),
    "t5-v1.1-small": _t5(8, 512, 6, 1024, feed_forward_proj="gated-gelu"),
    "t5-v1.1-base": _t5(12, 768, 12, 2048, feed_forward_proj="gated-gelu"),
    "t5-v1.1-large": _t5(24, 1024, 16, 2816, feed_forward_proj="gated-gelu"),
    "modernbert-base": _decoder(hf.ModernBertForMaskedLM, 22, 768, 12, 1152),
    "modernbert-large": _decoder(hf.ModernBertForMaskedLM, 28, 1024, 16, 2624),
    "smollm2-135m": _llama(30, 576, 9, 1536, kv_heads=3, vocabulary=49152),
    "llama-1b": _llama(16, 2048, 32, 8192, kv_heads=8, vocabulary=128256),
    "llama-8b": _llama(32, 4096, 32, 14336, kv_heads=8, vocabulary=128256, tied=False),
    "olmoe-1b-7b": _decoder(hf.OlmoeForCausalLM, 16, 2048, 16, 1024),
}

_ADAM = {"optimizer.name": "adamw", "optimizer.betas": [0.9, 0.999], "optimizer.weight_decay": 0.01}
_LINEAR = {"optimizer.schedule": "linear", "optimizer.final_lr_ratio": 0}
# Devlin et al. (2019), appendix A.2, and optimization.py in google-research/bert.
_BERT_TRAINING = {
    **_ADAM,
    **_LINEAR,
    "optimizer.eps": 1e-6,
    "optimizer.clip": 1,
    "optimizer.lr": 1e-4,
    "optimizer.warmup": 10_000,
    "batch.global_size": 256,
    "train.steps": 1_000_000,
    "model.dropout": 0.1,
}
_BERT = _BERT_TRAINING | {
    "data.seq_len": 128,
    "model.norm_eps": 1e-12,
    "objective.mask_rate": 0.15,
    "objective.random_share": 0.1,
    "objective.kept_share": 0.1,
    "objective.next_sentence": True,
}
# Clark et al. (2020), ELECTRA-Base.
_ELECTRA = _BERT_TRAINING | {
    "optimizer.lr": 2e-4,
    "train.steps": 766_000,
    "data.seq_len": 512,
    "objective.mask_rate": 0.15,
    "objective.weight": 50,
    "objective.sharing": "electra",
}
# Dong et al. (2019), section 2.4.
_UNILM = {
    **_ADAM,
    **_LINEAR,
    "optimizer.lr": 3e-5,
    "optimizer.warmup": 40_000,
    "batch.global_size": 330,
    "train.steps": 770_000,
    "data.seq_len": 512,
    "model.dropout": 0.1,
    "objective.mask_rate": 0.15,
    "objective.ngram_rate": 0.2,
    **{f"objective.{kind}": 2 for kind in ("bidirectional", "seq2seq")},  # in sixths
    **{f"objective.{kind}": 1 for kind in ("left_to_right", "right_to_left")},
}
# The README of zihangdai/xlnet, and Yang et al. (2019).
_XLNET = _BERT_TRAINING | {
    "data.seq_len": 512,
    "model.memory": 384,
    "model.activation": "gelu_tanh",
    "objective.mask_alpha": 6,
    "objective.mask_beta": 1,
    "objective.bi_data": True,
}
# Raffel et al. (2020), section 3.7, and the gin files of google-research/text-to-text-transfer-transformer.
_T5 = {
    "optimizer.name": "adafactor",
    "optimizer.weight_decay": 0,
    "optimizer.clip": 0,
    "optimizer.z_loss": 1e-4,
    "batch.global_size": 2**11,
    "train.steps": 1_000_000,
    "data.seq_len": 512,
    "model.dropout": 0.1,
    "objective.name": "span_corruption",
    "objective.noise_density": 0.15,
    "objective.mean_span": 3,
}
# Warner et al. (2024), table 3, and yamls/modernbert/modernbert-base-pretrain.yaml in AnswerDotAI/ModernBERT.
_MODERNBERT = {
    "optimizer.name": "stable_adamw",
    "optimizer.betas": [0.9, 0.98],
    "optimizer.eps": 1e-6,
    "data.seq_len": 1024,
    "model.dropout": 0.1,
    "model.rope_base": 10_000,
    "model.local_rope_base": 10_000,
    "model.window": 128,
    "objective.mask_rate": 0.3,
    "objective.valid_mask_rate": 0.15,
    "objective.next_sentence": False,
}
_GPT2 = {"data.seq_len": 1024, "batch.global_size": 512, "model.dropout": 0.1, "model.activation": "gelu_tanh"}
_LLAMA = {"model.dropout": 0, "model.norm_eps": 1e-5, "model.rope_base": 500_000, "model.rope_scaling": None}
# Muennighoff et al. (2024).
_OLMOE = {
    "model.dropout": 0,
    "model.experts_per_token": 8,
    "model.balance_loss": 0.01,
    "model.router_z_loss": 0.001,
    "data.seq_len": 4096,
    "batch.global_size": 1024,
    "optimizer.lr": 4e-4,
    "optimizer.betas": [0.9, 0.95],
    "optimizer.eps": 1e-8,
    "optimizer.weight_decay": 0.1,
    "optimizer.warmup": 2500,
    "optimizer.final_lr_ratio": 0.1,
    "optimizer.clip": 1,
}
# bin/train_elmo.py in allenai/bilm-tf. Its loss is 20 times the mean, and each of its rows is read in both directions.
_ELMO = {
    "model.layers": 2,
    "model.width": 512,
    "model.ffn": 4096,
    "model.cell_clip": 3,
    "model.projection_clip": 3,
    "model.negatives": 8192,
    "model.dropout": 0.1,
    "data.seq_len": 20,
    "batch.global_size": 2 * 3 * 128,
    "optimizer.name": "adagrad",
    "optimizer.lr": 0.2,
    "optimizer.schedule": "constant",
    "optimizer.warmup": 0,
    "optimizer.weight_decay": 0,
    "optimizer.clip": 10 / 20,
    "optimizer.initial_accumulator": 1 / 20**2,
    "train.steps": round(10 * 768_648_884 / (3 * 128 * 20), -4),
}

# How each source's run began.
RECIPES = {
    "electra-base": _ELECTRA,
    **dict.fromkeys(("bert-base", "bert-large", "bert-base-phased", "bert-large-phased"), _BERT),
    **dict.fromkeys(("unilm-base", "unilm-large", "unilm-base-phased", "unilm-large-phased"), _UNILM),
    # Bao et al. (2020).
    "unilm2-base": _LINEAR
    | {"optimizer.betas": [0.9, 0.98], "optimizer.eps": 1e-6, "optimizer.lr": 6e-4, "optimizer.warmup": 24_000}
    | {"batch.global_size": 7680, "train.steps": 500_000, "objective.mask_rate": 0.15, "objective.span_rate": 0.4},
    "xlnet-base": _XLNET,
    "xlnet-large": _XLNET
    | {"optimizer.lr": 4e-4, "optimizer.warmup": 40_000, "batch.global_size": 8192, "train.steps": 500_000},
    **{f"t5-{size}": _T5 for size in ("small", "base", "large", "3b", "11b")},
    **{f"t5-v1.1-{size}": _T5 | {"model.dropout": 0} for size in ("small", "base", "large")},
    **{f"gpt-{size}": _GPT2 for size in ("small", "medium", "large", "xl")},
    "modernbert-base": _MODERNBERT | {"batch.global_size": 768},
    "modernbert-base-phased": _MODERNBERT | {"batch.global_size": 768},
    "modernbert-large": _MODERNBERT | {"batch.global_size": 448},
    "smollm2-135m": _LLAMA | {"model.rope_base": 100_000, "model.init_std": 1 / 24},
    "llama-1b": _LLAMA | {"model.rope_scaling": {"factor": 32}},
    "llama-8b": _LLAMA | {"data.seq_len": 8192},
    "olmoe-1b-7b": _OLMOE,
    "elmo-original": _ELMO,
}
