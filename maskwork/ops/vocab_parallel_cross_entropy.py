from maskwork.ops.fused.cross_entropy import LOGITS_PER_CHUNK

__all__ = ["LOGITS_PER_CHUNK"]
