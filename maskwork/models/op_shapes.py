"""What a model asks of the ops, so that their self-check runs the kernels that the model will."""

from dataclasses import replace

from maskwork.config import ModelConfig
from maskwork.model_parallel.context_parallel import ContextParallel
from maskwork.models.layers.heads import LanguageHead
from maskwork.models.registry import build_model
from maskwork.ops import OpShapes


def all_op_shapes(config: ModelConfig, seq_len: int, tp_size: int = 1, cp_size: int = 1) -> list[OpShapes]:
    """The shapes on one rank, for each kind of block. Blocks that differ only in whom they see are one kind."""
    model = build_model(config, tp_size, padded=True)
    common = OpShapes(config.width, seq_len=seq_len, ffn=config.ffn // tp_size, dropout=config.dropout, attends=False)
    if isinstance(model.head, LanguageHead) and config.vocab_size:
        common = replace(common, vocab_rows=len(model.head.output.weight), vocab_size=config.vocab_size)
    common = replace(common, position_terms=(), windows=())
    kinds: dict[OpShapes, list[OpShapes]] = {}
    for layer in model.layers:
        if shapes := layer.op_shapes(common):
            if shapes.attends:
                heads, group = ContextParallel(size=cp_size).heads_and_group(shapes.heads, shapes.group)
                shapes = replace(shapes, heads=heads, group=group)
            kinds.setdefault(replace(shapes, position_terms=(), windows=(), causal=False), []).append(shapes)
    return [_merged(blocks) for blocks in kinds.values()] or [_merged([common])]


def _merged(blocks: list[OpShapes]) -> OpShapes:
    terms = sorted({terms for block in blocks for terms in block.position_terms})
    windows = dict.fromkeys(window for block in blocks for window in block.windows)
    return replace(blocks[0], position_terms=tuple(terms) or ("none",), windows=tuple(windows) or (None,))


def op_shapes(config: ModelConfig, seq_len: int, tp_size: int = 1, cp_size: int = 1) -> OpShapes:
    """The shapes of the model's first kind of block, for which attention is tuned."""
    return all_op_shapes(config, seq_len, tp_size, cp_size)[0]
