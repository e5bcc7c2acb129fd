"""What a model asks of the ops, so that their self-check runs the kernels that the model will."""

from dataclasses import replace

from maskwork.config import ModelConfig
from maskwork.models.layers.block import Block
from maskwork.models.layers.heads import LanguageHead
from maskwork.models.registry import build_model
from maskwork.ops import OpShapes


def op_shapes(config: ModelConfig, seq_len: int, tp_size: int = 1) -> OpShapes:
    """The shapes on one tensor rank. What the model lacks, such as ELMo's attention, keeps its default."""
    model = build_model(config, tp_size, padded=True)
    shapes = OpShapes(config.width, seq_len=seq_len, ffn=config.ffn // tp_size, dropout=config.dropout)
    if isinstance(model.head, LanguageHead) and config.vocab_size:
        shapes = replace(shapes, vocab_rows=len(model.head.output.weight), vocab_size=config.vocab_size)
    halves = [layer.first for layer in model.layers if isinstance(layer, Block)]
    if not halves:
        return replace(shapes, position_terms=("none",), attends=False)
    terms = {half.positions.terms if half.positions else "none" for half in halves}
    if any(half.cross_attention for half in halves):
        terms.add("none")
    block, reaches = halves[0].block, dict.fromkeys(half.block.reach for half in halves)
    return replace(
        shapes,
        heads=config.heads // tp_size,
        head_size=config.head_size,
        position_terms=tuple(sorted(terms)),
        causal=block.causal,
        memory=halves[0].memory_length or 0,
        activation=config.activation,
        gated=block.gated,
        attention_bias=block.attention_bias,
        feed_forward_bias=block.feed_forward_bias,
        rms_norm=block.rms_norm,
        pre_norm=block.pre_norm,
        inner_dropout=block.inner_dropout,
        norm_bias=block.norm_bias,
        group=halves[0].attention.local_group,
        windows=tuple(reaches),
        rotary=block.rotary,
        qk_norm=block.qk_norm,
        score_dropout=block.score_dropout,
    )
