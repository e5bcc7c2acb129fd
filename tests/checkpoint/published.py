"""Tiny models and tokenizers, made and saved by transformers."""

import copy
import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.processors import TemplateProcessing

WORDS = "a the ship Ship sails north south slowly river crew".split()
SIZES = {
    "Bert": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24},
    "DistilBert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
    "GPT2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128},
    "T5": {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    "XLNet": {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24},
}
SIZES |= {"Roberta": SIZES["Bert"], "XLMRoberta": SIZES["Bert"], "MT5": SIZES["T5"]}
SIZES |= {"Electra": SIZES["Bert"] | {"embedding_size": 8}}
SIZES |= {"ModernBert": SIZES["Bert"] | {"local_attention": 8}}
WITH_EXPERTS = ("Mixtral", "Qwen3Moe", "Olmoe")
DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3")
SIZES |= dict.fromkeys(DECODERS, SIZES["Bert"] | {"num_attention_heads": 4, "num_key_value_heads": 2})
SIZES |= dict.fromkeys(WITH_EXPERTS, SIZES["Llama"] | {"num_experts": 4, "num_experts_per_tok": 2})
SIZES["Qwen3Moe"] = SIZES["Qwen3Moe"] | {"moe_intermediate_size": 8}
SIZES |= {"EuroBert": SIZES["Llama"], "Gemma3": SIZES["Llama"] | {"head_dim": 8, "query_pre_attn_scalar": 12}}
SIZES["Gemma3"] |= {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA_3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"rope_theta": 50.0, "original_max_position_embeddings": 64}
"""A scaled rotation that leaves some of a small head's frequencies alone, slows some, and blends the others."""


def make_tokenizer(architecture, **options):
    if architecture == "EuroBert":  # It has no CLS or SEP, and ends each text with its end token.
        tokens = ["<|endoftext|>", "<|begin|>", "<|mask|>", *sorted(ByteLevel.alphabet())]
        roles = {"bos_token": "<|begin|>", "mask_token": "<|mask|>", "pad_token": "<|endoftext|>"}
        backend = transformers.GPT2Tokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[])._tokenizer
        backend.post_processor = TemplateProcessing(
            "$A <|endoftext|>", "$A <|endoftext|> $B <|endoftext|>", [(tokens[0], 0)]
        )
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokens[0], **roles, **options)
    if architecture in ("GPT2", "Gemma3", *DECODERS, *WITH_EXPERTS):
        tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
        kind = transformers.Qwen2Tokenizer if architecture.startswith("Qwen") else transformers.GPT2Tokenizer
        return kind(vocab={token: n for n, token in enumerate(tokens)}, merges=[], **options)
    if architecture == "Roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), "<mask>"]
        return transformers.RobertaTokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[], **options)
    if architecture.endswith(("Bert", "Electra")):
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s", *string.punctuation]
        if architecture == "ModernBert":
            options["model_input_names"] = ["input_ids", "attention_mask"]
        return transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)}, **options)
    pieces = [(f"▁{word}", -2.0) for word in ["", *WORDS]] + [(letter, -7.0) for letter in string.ascii_letters + "<>."]
    if architecture == "T5":
        marks = [(mark, 0.0) for mark in ("<pad>", "</s>", "<unk>", "<extra_id_0>", "<extra_id_1>")]
        return transformers.T5Tokenizer(vocab=marks + pieces, extra_ids=2, **options)
    if architecture == "MT5":
        marks = [(mark, 0.0) for mark in ("<pad>", "</s>", "<unk>", *(f"▁<extra_id_{n}>" for n in (3, 2, 1, 0)))]
        return transformers.T5Tokenizer(vocab=marks + pieces, extra_ids=0, **options)
    if architecture == "XLMRoberta":
        marks = [(mark, 0.0) for mark in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
        return transformers.XLMRobertaTokenizer(vocab=marks + pieces, **options)
    marks = [(mark, 0.0) for mark in ("<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>")]
    return transformers.XLNetTokenizer(vocab=marks + pieces, **options)


def publish(folder, architecture, kind, tokenizer=None, **options):
    """Save transformers' class `architecture + kind`, with every weight random, and a tokenizer."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = tokenizer or make_tokenizer(architecture)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    options = copy.deepcopy(SIZES[architecture] | ids | {"vocab_size": len(tokenizer)} | options)
    model_class = getattr(transformers, architecture + kind)
    model = model_class(model_class.config_class(**options))
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
