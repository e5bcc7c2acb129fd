from maskwork.ops.row_column_statistics import Block

__all__ = ["Block"]
