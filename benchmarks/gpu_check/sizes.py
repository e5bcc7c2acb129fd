"""Everything in which the rehearsal differs from the check on a GPU, apart from the device."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Timed(NamedTuple):
    """A row of the speed table."""

    preset: str
    rows: int
    small_rows: int
    overrides: tuple[str, ...] = ()

    @property
    def settings(self) -> tuple[str, ...]:
        return f"batch.global_size={self.rows}", *self.overrides


@dataclass(frozen=True)
class Sizes:
    presets: tuple[str, ...]
    """Each is compared with the reference ops, and timed."""
    layout_presets: tuple[str, ...]
    """Each also trains under every layout of one GPU, and the first on several ranks."""
    nccl_layouts: tuple[str, ...]
    encoder: str
    """A preset among `inference`, which is also trained with experts and by each of the `methods`."""
    methods: tuple[str, ...]
    timed: tuple[Timed, ...]
    large: tuple[str, ...]
    """A preset and its settings, to time with and without FP8."""
    inference: tuple[str, ...]
    """Presets whose model embeds or generates, here and in transformers. The first is also fine-tuned."""
    inference_precisions: tuple[str, ...]
    inference_texts: int
    """Sentences to embed. There are a quarter as many pages."""
    new_tokens: int
    """How many prompts are continued, and by how many tokens."""
    overrides: tuple[str, ...]
    """For every run."""
    preset_backend: str
    layout_backend: str
    characters: int
    """Of the corpus."""
    compared_rows: int
    compared_steps: int
    warm_up_steps: int
    timed_steps: int
    peer_steps: int
    kernel_precisions: tuple[str, ...]
    tiny_kernels: bool
    simulated_gpus: int = 0


_BASE_PRESETS = ("t5-base", "xlnet-base", "bert-base", "gpt-small", "modernbert-base", "smollm2-135m")
_TINY_PRESETS = ("t5-tiny", "xlnet-tiny", "bert-tiny", "gpt-tiny", "modernbert-tiny", "llama-tiny")

FULL = Sizes(
    presets=(*_BASE_PRESETS, "unilm-base", "elmo-original"),
    layout_presets=("t5-base", "xlnet-base"),
    nccl_layouts=(
        *("zero1", "zero2", "zero3", "graphs", "muon"),
        *("tensor", "pipeline", "all", "context", "interleave", "expert", "expert-context-tensor"),
    ),
    encoder="modernbert-base",
    methods=("experts", "distillation", "replaced_tokens", "contrastive", "block_diffusion", "pseudo_masked_lm"),
    timed=(
        Timed("xlnet-base", 128, 16),
        Timed("t5-base", 256, 32),
        Timed("bert-base", 256, 32),
        Timed("modernbert-base", 128, 8, ("model.dropout=0",)),
        Timed("smollm2-135m", 64, 8),
        Timed("gpt-small", 64, 8, ("model.dropout=0",)),
    ),
    large=("llama-1b", "batch.global_size=16", "data.seq_len=4096"),
    inference=("modernbert-base", "smollm2-135m", "t5-base"),
    inference_precisions=("fp32", "bf16"),
    inference_texts=4000,
    new_tokens=32,
    overrides=(),
    preset_backend="triton",
    layout_backend="triton",
    characters=12_000_000,
    compared_rows=8,
    compared_steps=8,
    warm_up_steps=3,
    timed_steps=8,
    peer_steps=3,
    kernel_precisions=("bf16", "fp16", "fp32"),
    tiny_kernels=False,
)

# Triton's interpreter is slow, so the layouts take the reference ops. Its bf16 products are wrong, so it runs in fp32.
REHEARSAL = Sizes(
    presets=("gpt-tiny",),
    layout_presets=("gpt-tiny",),
    nccl_layouts=("zero3",),
    encoder="gpt-tiny",
    methods=("distillation",),
    timed=(Timed("gpt-tiny", 2, 1),),
    large=("gpt-tiny", "batch.global_size=2"),
    inference=("gpt-tiny",),
    inference_precisions=("fp32",),
    inference_texts=8,
    new_tokens=4,
    overrides=("model.layers=1", "model.heads=2", "data.seq_len=8", "data.vocab_size=400", "train.precision=fp32"),
    preset_backend="triton",
    layout_backend="reference",
    characters=100_000,
    compared_rows=4,
    compared_steps=2,
    warm_up_steps=1,
    timed_steps=1,
    peer_steps=1,
    kernel_precisions=("fp32",),
    tiny_kernels=True,
    simulated_gpus=1,
)

# Every family and layout, with the real check's steps and precision. For that, all runs take the reference ops.
LONG_REHEARSAL = replace(
    FULL,
    presets=(*_TINY_PRESETS, "unilm-tiny", "elmo-tiny"),
    layout_presets=("t5-tiny", "xlnet-tiny"),
    encoder="modernbert-tiny",
    timed=tuple(Timed(preset, 4, 2) for preset in _TINY_PRESETS),
    large=("llama-tiny", "batch.global_size=2"),
    inference=("modernbert-tiny", "llama-tiny", "t5-tiny"),
    inference_texts=8,
    new_tokens=4,
    overrides=("model.layers=2", "data.seq_len=32", "data.vocab_size=400", "train.precision=bf16"),
    preset_backend="reference",
    layout_backend="reference",
    characters=100_000,
    compared_rows=4,
    timed_steps=1,
    kernel_precisions=("fp16",),
    tiny_kernels=True,
    simulated_gpus=2,
)
