"""A family's settings class: its keys, its defaults, and what a starting model decides."""

import pickle

import pytest

from maskwork import ModelSpec
from maskwork import layers as L
from maskwork.config import FAMILIES, ModelSettings
from maskwork.errors import UserError
from maskwork.models import all_op_shapes, build_model, resolve_model, starting_from


def resolved(family, seq_len=32, **keys):
    return resolve_model(ModelSettings(family=family, **keys), seq_len)


def _two_kinds_of_block(params, config):
    kinds = [L.BlockConfig(), L.BlockConfig(reach=4), L.BlockConfig(pre_norm=True, gated=True, rotary=True)]
    blocks = [L.Block(params / f"blocks.{index}", config, kind) for index, kind in enumerate(kinds)]
    return [L.PlainEmbedding(params, config), *blocks, L.Head(config)]


SHORT = ModelSpec(
    layers=_two_kinds_of_block,
    row_kinds=("causal",),
    objective="causal_lm",
    settings=("rope_base", "kv_heads", "memory", "window"),
    defaults=lambda settings, seq_len: {"rope_base": seq_len * settings.layers},
)
SHORT_NAME = f"{__name__}:SHORT"


@pytest.mark.parametrize("family", [*FAMILIES, SHORT_NAME])
def test_stored_settings_resolve_to_the_same_model_whatever_the_rows(family):
    config = resolved(family, vocab_size=99)
    assert resolved(seq_len=8, **config.model_dump(mode="json")) == config
    assert pickle.loads(pickle.dumps(config)) == config


def test_a_model_has_only_its_own_familys_keys():
    own = resolved("gpt").model_dump().keys() - ModelSettings.model_fields.keys()
    assert own == {"init_std", "positions", "causal"}
    assert not hasattr(resolved("llama"), "positions") and resolved("llama").max_positions is None


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("gpt", {"window": 8}, "model: 'window' applies to modernbert, llama and gemma, not to gpt."),
        ("llama", {"windw": 8}, "Unknown key 'model.windw'. Did you mean 'model.window'?"),
        ("llama", {"windw": None}, "Unknown key 'model.windw'."),
        ("llama", {"lr": 1}, "Did you mean 'optimizer.lr'?"),
        ("llama", {"rope_scaling": {"facter": 2}}, "Did you mean 'model.rope_scaling.factor'?"),
        ("llama", {"kv_heads": 3}, "4 heads cannot share 3 key-value heads"),
        ("llama", {"width": 30}, "4 heads do not divide a width of 30"),
        ("modernbert", {"global_layers": [4]}, "names layer 4, but the layers are 0 to 3"),
        ("gpt", {"activation": "silu"}, "model.activation: input should be 'gelu_tanh', 'gelu' or 'relu'"),
        ("gpt", {"positions": 16}, "data.seq_len is 32, but the model has only 16 positions"),
        ("elmo", {"word_vectors": "glove.txt"}, "not to elmo"),
        (SHORT_NAME, {"init_std": 0.1}, "'init_std' applies to"),
    ],
)
def test_a_wrong_key_is_refused_with_its_cause(family, keys, message):
    with pytest.raises(UserError) as refusal:
        resolved(family, **keys)
    assert message in str(refusal.value)


def test_null_is_the_default_unless_it_is_a_value():
    assert resolved("modernbert", window=None, memory=None) == resolved("modernbert", window=128)
    assert resolved("elmo", cell_clip=None).cell_clip is None


def test_named_keys_start_with_their_features_off():
    config = resolved(SHORT_NAME, layers=3)
    assert (config.rope_base, config.kv_heads, config.memory, config.window) == (96, 4, 0, 0)
    assert (config.init_std, config.head_size, config.causal) == (0.02, 64, False)
    assert build_model(config).memory_shapes == {}


def test_the_self_check_is_told_of_every_kind_of_block():
    plain, rotary = all_op_shapes(resolved(SHORT_NAME, vocab_size=99), 32)
    assert (plain.windows, plain.gated, plain.rotary, plain.pre_norm) == ((None, 4), False, False, False)
    assert (rotary.windows, rotary.gated, rotary.rotary, rotary.pre_norm) == ((None,), True, True, True)


@pytest.mark.parametrize(
    ("wanted", "pretrains", "outcome"),
    [
        ({"positions": 600, "dropout": 0.3, "causal": True}, False, {"positions": 600, "dropout": 0.3, "causal": True}),
        ({"vocab_size": 120, "next_sentence": True}, True, {"vocab_size": 120, "next_sentence": True}),
        ({"family": "unilm"}, True, {"segments": 6, "norm_eps": 1e-12, "layers": 2}),
        ({"positions": 100}, True, "model.positions is 100, but old has 512"),
        ({"vocab_size": 120}, False, "model.vocab_size is 120, but old has 99"),
        ({"padding_id": 1}, True, "model.padding_id is 1, but old has None"),
        ({"family": "gpt"}, True, "old is a bert model, but model.family is gpt"),
    ],
)
def test_a_starting_model_decides_the_shape_and_leaves_the_rest(wanted, pretrains, outcome):
    stored = resolved("bert", layers=2, vocab_size=99, next_sentence=False)
    if isinstance(outcome, str):
        with pytest.raises(UserError, match=outcome):
            starting_from(stored, wanted, "old", pretrains)
    else:
        config = resolved(**starting_from(stored, wanted, "old", pretrains))
        assert config.model_dump(include=set(outcome)) == outcome
