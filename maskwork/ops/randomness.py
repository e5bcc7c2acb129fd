"""Dropout as a pure function of where an element is, the same bits in every back end.

With `word(n)` the n-th output of SplitMix64 seeded by the key,

    row    = word(id * 4096 + global head)         head 0 outside attention
    column = word(-1 - index)                      index: global channel, or the key's index in attention
    keep   = int32((low32(row) | 1) * low32(column) + high32(row)) >= threshold

The costly mixing happens once per row and once per column; an element costs one 32-bit multiply-add and
a signed comparison. Each row is an odd-multiplier bijection of random column words, so its elements are
independent, and each row has its own multiplier and addend.
"""

import functools
import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

# SplitMix64's constants, as the signed values that int64 tensors accept.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
HEADS_PER_ID = 4096


@functools.lru_cache(1024)
def dropout_key(seed: int, step: int, site: str) -> int:
    """A 63-bit key for one use of dropout in one step, the same in every process."""
    digest = hashlib.blake2b(f"{seed}/{step}/{site}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def dropout_ids(rows: Tensor, positions: Tensor, stream: int = 0) -> Tensor:
    """One int64 per (global row < 2**24, stream < 8, position < 2**24). The tensors broadcast."""
    return torch.add(positions.long() & (2**24 - 1), rows.long() * 8 + stream, alpha=2**24)


@dataclass(frozen=True)
class Dropout:
    """One use of dropout.

    `key` holds a `dropout_key`, as one int64 on the input's device. Both passes read it from there, so a replayed CUDA
    graph draws new masks. `ids` has one id per row of the input, or per query ([B, Lq]) in attention. `offset` is the
    global index of the input's first channel, or of its first head in attention.
    """

    p: float
    key: Tensor
    ids: Tensor
    offset: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.p < 1:
            raise ValueError(f"The dropout probability must lie in [0, 1), not {self.p}.")

    @property
    def threshold(self) -> int:
        """An element is kept when its signed 32-bit hash is at least this."""
        return int(self.p * 2**32) - 2**31

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p)

    def keep_channels(self, channels: int) -> Tensor:
        """The mask [N, channels]."""
        columns = torch.arange(self.offset, self.offset + channels, device=self.ids.device)
        return self._keep(self.ids * HEADS_PER_ID, columns)

    def keep_scores(self, heads: int, keys: int) -> Tensor:
        """The mask [B, heads, Lq, keys]."""
        head = torch.arange(self.offset, self.offset + heads, device=self.ids.device)
        rows = self.ids[:, None, :] * HEADS_PER_ID + head[:, None]
        return self._keep(rows, torch.arange(keys, device=self.ids.device))

    def _keep(self, rows: Tensor, columns: Tensor) -> Tensor:
        return _hash(self.key, rows, columns) >= self.threshold


def gumbel_noise(key: Tensor, ids: Tensor, columns: Tensor) -> Tensor:
    """fp32 [N, columns], from the top 23 bits of the hash that dropout would have for these channels."""
    uniform = ((_hash(key, ids * HEADS_PER_ID, columns) >> 9).float() + (2**22 + 0.5)) / 2**23
    return -(-uniform.log()).log()


def _hash(key: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    row = _word(key, rows)[..., None]
    column = _word(key, -1 - columns)
    return (row.int() | 1) * column.int() + (row >> 32).int()


def _word(key: Tensor, counter: Tensor) -> Tensor:
    z = counter * GOLDEN + key
    z = _xor_shift(z, 30) * FIRST_MULTIPLIER
    z = _xor_shift(z, 27) * SECOND_MULTIPLIER
    return _xor_shift(z, 31)


def _xor_shift(z: Tensor, bits: int) -> Tensor:
    # The mask turns torch's arithmetic shift into a logical one.
    return z ^ ((z >> bits) & ((1 << (64 - bits)) - 1))
