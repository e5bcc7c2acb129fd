"""Commands on a saved model."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from maskwork.errors import UserError
from maskwork.launcher.arguments import count_option, folder_or_url, input_path, result_file
from maskwork.launcher.console import EncodingOption, JsonOption, ModelArgument, counted, print_result

FamilyOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="For a run of a family of your own: allows importing it.")
]


DeviceOption = Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="Where the model runs.")]
PrecisionOption = Annotated[
    str, typer.Option(metavar="fp32|bf16|fp16|auto", help="What it computes in. auto is bf16 on a GPU that has it.")
]


def export(
    model: ModelArgument,
    out: Annotated[str, typer.Option(metavar="DIR", parser=folder_or_url, help="The folder or URL to write.")],
    dtype: Annotated[str, typer.Option(metavar="fp32|bf16|fp16", help="Of the weights.")] = "fp32",
    average: Annotated[int, count_option(help="Write the mean of the run's last N checkpoints.")] = 1,
    network: Annotated[str, typer.Option(metavar="model|generator", help="Of a run of replaced_tokens.")] = "model",
    family: FamilyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a folder that stock transformers opens; for ELMo, options.json and weights.hdf5."""
    from maskwork.checkpoint.exporting import export_model
    from maskwork.runs.models import averaged, network_of, open_model

    saved = network_of(averaged(open_model(model, family=family), average), network)
    export_model(saved, out, dtype)  # A `Path`, unless it is a URL.
    print_result({"out": str(out)}, f"Exported {model} to {out}.", as_json)


def align(
    model: ModelArgument,
    steps: Annotated[int, count_option(help="Training steps to compare.")] = 100,
    family: FamilyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare a model with transformers, from its names to its training. Exits 1 if they differ."""
    from maskwork.parity import checks
    from maskwork.runs.models import open_model

    results = []
    for check in checks.align(open_model(model, family=family), steps):
        results.append(asdict(check) | {"difference": min(check.difference, 1e300), "passed": check.passed})
        if not as_json:
            verdict = "ok" if check.passed else "FAILED"
            figures = f"{check.name:<22}{check.difference:<10.2g}limit {check.tolerance:<8g}"
            print(f"{figures}{verdict:<8}{check.where}".rstrip(), flush=True)
    passed = all(result["passed"] for result in results)
    print_result(
        {"passed": passed, "checks": results},
        f"{model} {'is' if passed else 'is NOT'} aligned with transformers.",
        as_json,
    )
    raise typer.Exit(0 if passed else 1)


def generate(
    model: ModelArgument,
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="Inputs.")] = None,
    file: Annotated[
        str | None,
        typer.Option("--input", metavar="FILE", parser=input_path, help="A file with an input on each line."),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Reply in the model's chat template. An input may be JSON with `messages`.")
    ] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message. It implies --chat.")] = None,
    beams: Annotated[int, count_option(least=None, help="Hypotheses to keep; 1 is greedy.")] = 1,
    max_new_tokens: Annotated[
        int | None,
        count_option(
            least=None, help="The longest output.", show_default="64, or a fine-tuned model's task.max_target"
        ),
    ] = None,
    length_penalty: Annotated[float, typer.Option(help="Scores are divided by the length to this power.")] = 1.0,
    length_style: Annotated[str, typer.Option(help="plain, or gnmt for (5 + length) / 6.")] = "plain",
    early_stopping: Annotated[
        bool, typer.Option("--early-stopping", help="Stop once --beams hypotheses have ended.")
    ] = False,
    no_repeat_ngram: Annotated[int, count_option(least=None, help="Never repeat a run of this many tokens.")] = 0,
    repeatable: Annotated[list[str] | None, typer.Option(help="A token that exempts a run from that.")] = None,
    temperature: Annotated[float, typer.Option(help="Above 0, sample.")] = 0,
    top_k: Annotated[int, count_option(least=None, help="Sample among the k likeliest tokens.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that reach this probability.")] = 1.0,
    diffusion_steps: Annotated[
        int | None, count_option(help="Write by diffusion, in this many passes.", show_default="one for each token")
    ] = None,
    diffusion_block: Annotated[
        int | None, count_option(help="Diffusion: fill in blocks of this many tokens, from left to right.")
    ] = None,
    diffusion_order: Annotated[
        str | None,
        typer.Option(
            help="Diffusion: fill in masks by confidence, which is the default, or at random.",
            metavar="confidence|random",
        ),
    ] = None,
    seed: Annotated[int, count_option(least=None, help="Decides what is sampled.")] = 0,
    rows: Annotated[int | None, count_option(help="Inputs decoded together.", show_default="as many as fit")] = None,
    cache: Annotated[bool, typer.Option(help="Keep keys and values from step to step.")] = True,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "fp32",
    encoding: EncodingOption = None,
    family: FamilyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print one line for each input. A line break in an output is shown as \\n."""
    from maskwork.api import load
    from maskwork.data_pipeline.readers import read_lines

    if not texts and not file:
        raise UserError("Give the inputs as arguments, or as lines of a file with --input.")
    inputs = [*(texts or ()), *(line.values for line in (read_lines(file, encoding) if file else ()))]
    chat = chat or system is not None
    outputs = load(model, family=family, device=device, precision=precision).generate(
        list(map(_conversation, inputs)) if chat else inputs,
        chat=chat,
        system=system,
        seed=seed,
        rows=rows,
        cache=cache,
        beams=beams,
        max_new_tokens=max_new_tokens,
        length_penalty=length_penalty,
        length_style=length_style,
        early_stopping=early_stopping,
        no_repeat_ngram=no_repeat_ngram,
        repeatable=repeatable or (),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        diffusion_steps=diffusion_steps,
        diffusion_block=diffusion_block,
        diffusion_order=diffusion_order,
    )
    print_result({"outputs": outputs}, "\n".join("\\n".join(text.strip().splitlines()) for text in outputs), as_json)


def _conversation(line: str) -> Any:
    """The messages that a line of JSON holds, or else the line, as a user's message."""
    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"messages": list(messages)} | ([{"role": _}, *_] as messages):
                return messages
    return line


def embed(
    model: ModelArgument,
    file: Annotated[
        str,
        typer.Option(
            "--input",
            metavar="FILE",
            parser=input_path,
            help="A sentence on each line; for ELMo, with spaces between words.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", parser=result_file, help="An HDF5 file; with --pool or an embedder, also .npy."),
    ],
    pool: Annotated[
        str | None,
        typer.Option(
            metavar="mean|first|last|model",
            help="Write one vector for each line, from the last layer. `model` is an embedder's own vector.",
        ),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="query|document", help="Put this prompt of an embedder before each line.")
    ] = None,
    carry_state: Annotated[
        bool, typer.Option("--carry-state", help="ELMo: start each sentence from the state after the last.")
    ] = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "fp32",
    encoding: EncodingOption = None,
    family: FamilyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write every layer's vectors for each sentence, or with --pool one vector for each."""
    from maskwork.data_pipeline.readers import read_lines
    from maskwork.inference.embedding import own_pool, sentences_of, write_embeddings
    from maskwork.inference.loading import device_and_dtype, load_runner
    from maskwork.models import get_model_spec
    from maskwork.runs.models import open_model

    saved = open_model(model, family=family)
    lines = list(read_lines(file, encoding))
    if carry_state and not get_model_spec(saved.config.family).recurrent:
        raise UserError("--carry-state is for ELMo.")
    if not lines:
        raise UserError(f"{file} is empty.")
    if not pool and out.suffix == ".npy":
        pool = own_pool(saved)
    sentences = sentences_of(saved, lines, pool, prompt)
    runner = load_runner(saved, *device_and_dtype(device, precision), head="none", activity="Embedding")
    write_embeddings(sentences, runner, out, carry_state)
    text = f"Wrote the vectors of {counted(len(lines), 'sentence')} to {out}."
    print_result({"sentences": len(lines), "out": str(out)}, text, as_json)
