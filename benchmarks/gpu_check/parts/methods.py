"""Experts, second networks and rows with two copies learn through the kernels and in graphs as on the plain paths."""

import json
from collections.abc import Callable
from functools import partial

from benchmarks.gpu_check.checks import Check, Figures
from benchmarks.gpu_check.parts.losses import EXPERTS, compare_with_reference, kernel_run, short_run
from benchmarks.gpu_check.parts.paths import GRAPHS
from benchmarks.gpu_check.runs import Runs, made_up_documents


def _with_a_teacher(runs: Runs) -> tuple[str, ...]:
    kernel_run(runs, runs.sizes.encoder)
    return ("seed=1", f"teacher.model={runs.folder(f'{runs.sizes.encoder}-kernels')}")


def _with_pairs(runs: Runs) -> tuple[str, ...]:
    """Each query is a part of its document."""
    texts, path = made_up_documents(runs.sizes.characters // 4, 200, spread=0.5), runs.folder("pairs.jsonl")
    path.write_text("".join(json.dumps({"query": text[: len(text) // 2], "document": text}) + "\n" for text in texts))
    source = json.dumps([{"input": "query", "target": "document", "path": str(path)}])
    return "objective.name=contrastive", f"data.train={source}", f"data.tokenizer={runs.folder('corpus')}"


METHODS: dict[str, Callable[[Runs], tuple[str, ...]]] = {
    "experts": lambda _: EXPERTS,
    "distillation": _with_a_teacher,
    "replaced_tokens": lambda _: ("objective.name=replaced_tokens",),
    "contrastive": _with_pairs,
    "block_diffusion": lambda _: ("objective.name=block_diffusion",),
    "pseudo_masked_lm": lambda _: ("objective.name=pseudo_masked_lm",),
}


def _method(runs: Runs, name: str) -> Figures:
    preset, variant = runs.sizes.encoder, METHODS[name](runs)
    settings = (*short_run(runs, preset), *variant, GRAPHS)
    history = runs.train(f"{preset}-{name}", preset, runs.sizes.layout_backend, *settings)
    return compare_with_reference(runs, preset, history, *variant)


def checks(runs: Runs) -> list[Check]:
    return [Check(f"methods/{name}", partial(_method, runs, name), shares_gpu=True) for name in runs.sizes.methods]
