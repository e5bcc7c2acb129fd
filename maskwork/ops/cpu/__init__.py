"""The C++ back end."""

import torch

from maskwork.errors import UserError
from maskwork.ops.cpu.attention import CpuAttention
from maskwork.ops.cpu.library import Library
from maskwork.ops.cpu.lstm import CpuLstm
from maskwork.ops.cpu.matmul import CpuMatmul, own_matmul_is_faster
from maskwork.ops.cpu.rowwise import CpuLoss, CpuRows
from maskwork.ops.fused_attention import FusedAttention
from maskwork.ops.matmul import Matmul
from maskwork.ops.rowwise import RowwiseOps


class Backend(RowwiseOps):
    def __init__(self, device: torch.device, build: str | None = None, own_matmul: bool | None = None) -> None:
        if device.type != "cpu":
            raise UserError("It runs on processors only.")
        library = Library(build)
        if own_matmul is None:
            own_matmul = own_matmul_is_faster(library.build)
        super().__init__(CpuRows(library))
        products = CpuMatmul(library) if own_matmul else Matmul()
        self.description = f"cpu ({library.build}, {'own' if own_matmul else 'torch'} matmul)"
        self.linear, self.linears = products.linear, products.linears
        self.attention = FusedAttention(CpuAttention(library)).attention
        self.linear_cross_entropy = CpuLoss(library, products).linear_cross_entropy
        self.lstm = CpuLstm(library, products).lstm
