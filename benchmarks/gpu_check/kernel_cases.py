"""The process that compares one group of kernels with the reference, forward and backward."""

import argparse
import json
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch

from benchmarks.gpu_check.parts.kernels import GROUPS
from maskwork.batch import Pattern
from maskwork.distributed.threads import backward_in_this_thread
from maskwork.ops.cases import Case, Cases, disagreement
from maskwork.ops.reference.activation import ACTIVATIONS
from maskwork.ops.triton import Backend

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
POSITION_TERMS = {"plain-attention": "none", "t5-attention": "offset", "xlnet-attention": "segments"}
DROPOUT_RATES = (0.1, 0.0)

NamedCases = Iterator[tuple[str, Case]]


@dataclass(frozen=True)
class Shapes:
    batch: int
    heads: int
    queries: int
    keys: int
    rows: int
    width: int
    ffn: int
    vocabulary: int


# Every loop takes several turns and ends in a partial one: over tiles of keys and of queries, over the rows of a
# program (there are 1,024 programs), over the columns of a row, and over the loss's chunks of 2**27 logits.
SHAPES = {
    "full": Shapes(batch=2, heads=4, queries=597, keys=901, rows=6001, width=768, ffn=3000, vocabulary=50257),
    "tiny": Shapes(batch=1, heads=1, queries=9, keys=13, rows=3, width=24, ffn=40, vocabulary=1100),
}


def attention_cases(cases: Cases, shapes: Shapes, terms: str, head_sizes: tuple[int, ...]) -> NamedCases:
    for size, pattern, p in product(head_sizes, ("mixed", "packed", "causal", "full"), DROPOUT_RATES):
        shape = (shapes.batch, shapes.queries, shapes.keys, shapes.heads, size)
        yield f"heads of {size}, {pattern}, dropout {p}", cases.attention(*shape, terms=terms, pattern=pattern, p=p)
    # Whole rows, whose pattern the host knows. Without dropout or position terms they go to torch's flash attention.
    lengths = (shapes.keys,) * shapes.batch
    for pattern, p in product(("causal", "full"), DROPOUT_RATES):
        shape = (shapes.batch, shapes.keys, shapes.keys, shapes.heads, 64)
        arguments = cases.attention(*shape, terms=terms, pattern=pattern, p=p).arguments
        known = replace(arguments["visibility"], pattern=Pattern(pattern == "causal", lengths, padded=False))
        yield f"known to be {pattern}, dropout {p}", Case("attention", arguments | {"visibility": known})


def grouped_attention_cases(cases: Cases, shapes: Shapes) -> NamedCases:
    """Sliding windows, grouped heads and rotations, as ModernBERT, SmolLM2 and Qwen have them: without dropout.

    Private keys have dropout, as in UniLMv2.
    """
    for size, group, reach, patterns in (
        (64, 1, shapes.keys // 14 + 1, ("mixed", "packed", "full")),
        (64, 3, None, ("mixed", "packed")),
        (128, 2, shapes.keys // 3, ("mixed", "causal")),
    ):
        shape = (shapes.batch, shapes.queries, shapes.keys, shapes.heads * group, size)
        for pattern in patterns:
            case = cases.attention(*shape, pattern=pattern, p=0, group=group, radius=reach)
            yield f"heads of {size} in groups of {group}, {pattern}, reach {reach}", case
    for pattern, reach in (("copies", None), ("copies", shapes.keys // 14 + 1), ("private", None)):
        case = cases.attention(shapes.batch, shapes.keys, shapes.keys, shapes.heads, 64, pattern=pattern, radius=reach)
        yield f"private keys, {pattern}, reach {reach}", case
    for norm, queries in product((False, True), (None, shapes.queries)):
        case = cases.rotary(shapes.batch, shapes.rows, 3 * shapes.heads, 64, group=3, norm=norm, queries=queries)
        yield f"rotation, norm={norm}, queries={queries}", case


def projected_attention_cases(cases: Cases, shapes: Shapes, head_sizes: tuple[int, ...]) -> NamedCases:
    """Attention that also rotates q and k, and sums the gradient of their bias."""
    for size, radius in product(head_sizes, (None, min(64, shapes.keys // 3))):
        case = cases.attention(shapes.batch, shapes.keys, shapes.keys, shapes.heads, size, radius=radius)
        yield f"heads of {size}, radius {radius}", cases.projected(case, rotary=True, bias=True)


def row_cases(cases: Cases, shapes: Shapes) -> NamedCases:
    rows, width = shapes.rows, shapes.width
    yield "dropout", cases.dropout(rows, width)
    for norm, options in {"LayerNorm": {"rms": False, "bias": True}, "RMSNorm": {"rms": True, "bias": False}}.items():
        yield norm, cases.norm(rows, width, **options)
        for p in DROPOUT_RATES:
            yield f"dropout {p}, add, {norm}", cases.dropout_add_norm(rows, width, p=p, **options)
        yield f"add, {norm} after it", cases.dropout_add_norm(rows, width, post_norm=True, **options)
    yield "add, LayerNorm without biases", cases.dropout_add_norm(rows, width, p=0, bias=False, norm_bias=False)
    for p, bias in product(DROPOUT_RATES, (True, False)):
        yield f"dropout {p}, add, bias={bias}", cases.dropout_add(rows, width, p=p, bias=bias)
    for kind, p, gate in product(ACTIVATIONS, DROPOUT_RATES, (False, True)):
        case = cases.activation(rows, shapes.ffn, kind=kind, p=p, bias=not gate, gate=gate)
        yield f"{kind}, dropout {p}, gate={gate}", case
    loss = (rows, width, shapes.vocabulary)
    yield "loss", cases.linear_cross_entropy(*loss)
    yield "smoothed loss with z-loss", cases.linear_cross_entropy(*loss, bias=False, label_smoothing=0.1, z_loss=0.01)
    # Among very many values, rounding would put some on the other side of a clip, and so change their gradients.
    yield "LSTM", cases.lstm(shapes.batch, 3, shapes.ffn, width, clip=None)
    yield "clipped LSTM", cases.lstm(shapes.batch, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answer", type=Path)
    parser.add_argument("precision", choices=DTYPES)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("size", choices=SHAPES)
    options = parser.parse_args()
    device, shapes = torch.device("cuda", 0), SHAPES[options.size]
    backend, cases = Backend(device), Cases(device, DTYPES[options.precision])
    if options.group == "rows":
        named_cases = row_cases(cases, shapes)
    elif options.group == "grouped-attention":
        named_cases = grouped_attention_cases(cases, shapes)
    elif options.group == "projected-attention":
        named_cases = projected_attention_cases(cases, shapes, (64, 256) if options.precision == "bf16" else (64,))
    else:
        # Only the largest T5 presets have heads of 128, and they train in bf16.
        head_sizes = (64, 128) if options.precision == "bf16" else (64,)
        named_cases = attention_cases(cases, shapes, POSITION_TERMS[options.group], head_sizes)
    problems = {}
    for name, case in named_cases:
        try:
            problems[name] = disagreement(getattr(backend, case.op), case)
        except Exception as error:  # One kernel that does not compile must not hide the others.
            traceback.print_exc()
            problems[name] = f"{type(error).__name__}: {error!s:.300}"
        print(f"{name}: {problems[name] or 'agrees'}")
    options.answer.write_text(json.dumps(problems, indent=1))


if __name__ == "__main__":
    with backward_in_this_thread():
        main()
