"""`maskwork data`."""

import json
import os
import sys
from contextlib import closing, suppress
from enum import StrEnum
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from maskwork.errors import UserError
from maskwork.launcher.arguments import count_option, folder_or_url, input_path
from maskwork.launcher.console import EncodingOption, JsonOption, Overrides, counted, print_result

if TYPE_CHECKING:
    from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer

app = typer.Typer(no_args_is_help=True, help="Prepare, check and look at corpora.")

Folder = Annotated[str, typer.Argument(metavar="DIR", parser=input_path, help="A prepared folder or URL.")]
Format = StrEnum("Format", ["auto", "text", "json", "table", "parquet", "tar", "arrow", "wet", "wiki"])
Copies = StrEnum("Copies", ["exact", "near"])
ExecutorName = StrEnum("ExecutorName", ["local", "slurm"])
Documents = StrEnum("Documents", ["file", "line", "block"])


@app.command()
def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", parser=input_path, help="Files, folders, globs, brace ranges or URLs."),
    ],
    out: Annotated[
        Any, typer.Option(metavar="FOLDER|URL", parser=folder_or_url, help="The folder to write, here or in a store.")
    ],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", parser=input_path, help="Use this tokenizer, and train none.")
    ] = None,
    vocab_size: Annotated[
        int | None, count_option(most=2**24, help="Size of the tokenizer to train.", show_default="32000")
    ] = None,
    text_field: Annotated[
        str | None, typer.Option(help="The field with the text: a name, a column's number or a template.")
    ] = None,
    query: Annotated[
        str | None, typer.Option("--input", metavar="FIELD", help="Prepare pairs for `contrastive`: the query's field.")
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="FIELD", help="Pairs: the field with the document.")] = None,
    negatives: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Pairs: a field with hard negatives.")
    ] = None,
    query_prompt: Annotated[str, typer.Option(metavar="TEXT", help="Pairs: put before each query.")] = "",
    document_prompt: Annotated[str, typer.Option(metavar="TEXT", help="Pairs: put before each other text.")] = "",
    encoding: EncodingOption = None,
    documents: Annotated[
        Documents, typer.Option(help="In plain text, a document is a file, a line, or a block between blank lines.")
    ] = Documents.file,
    separator: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="A line that ends a document; '' for none.",
            show_default="the tokenizer's end token, or <|endoftext|>",
        ),
    ] = None,
    no_chat_template: Annotated[
        bool, typer.Option("--no-chat-template", help="Read conversations as transcripts, with no replies marked.")
    ] = False,
    keep_special_tokens: Annotated[
        bool, typer.Option("--keep-special-tokens", help="Special tokens that the text spells are meant: keep them.")
    ] = False,
    file_format: Annotated[
        Format, typer.Option("--format", help="By default found from each file's name and content.")
    ] = Format.auto,
    valid_fraction: Annotated[
        float, typer.Option(help="Share of the text to hold out: at least a block's worth, and at most 32 Mi tokens.")
    ] = 0.01,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Continue past bad records, and list them in a file.")
    ] = False,
    chinese_words: Annotated[
        bool, typer.Option("--chinese-words", help="Find the words of Chinese text, for whole-word masking.")
    ] = False,
    deduplicate: Annotated[
        Copies | None, typer.Option(help="Keep the first of each set of copies: exact ones, or near ones too.")
    ] = None,
    decontaminate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", parser=input_path, help="Drop documents that share 12 words with this text or task."
        ),
    ] = None,
    filters: Annotated[
        list[str] | None,
        typer.Option("--filter", metavar="MODULE:NAME", help="Apply this filter of datatrove's, or list of filters."),
    ] = None,
    append: Annotated[
        bool, typer.Option("--append", help="Add to the corpus in --out. Runs that read it go on unchanged.")
    ] = False,
    executor: Annotated[
        ExecutorName | None, typer.Option(help="Run the tasks with datatrove: on this machine's cores, or on Slurm.")
    ] = None,
    workers: Annotated[
        int | None, count_option(help="The executor's tasks at once.", show_default="the cores; on Slurm 256")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Be task I, counted from 0, of an indexed job of N.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Tokenise text into WebDataset shards. Under mpirun, the processes share the work."""
    from maskwork.data_pipeline.prepare.curation.options import Curation
    from maskwork.data_pipeline.prepare.preparation import Preparation
    from maskwork.data_pipeline.prepare.text_tokenizer import ChineseSegmenter
    from maskwork.data_pipeline.readers import ReadOptions, find_inputs
    from maskwork.data_pipeline.readers.pairs import PairFields
    from maskwork.launcher.executors import chosen_executor

    if tokenizer and vocab_size is not None:
        raise UserError("Give --tokenizer or --vocab-size, not both.")
    if append and vocab_size is not None:
        raise UserError("--append takes the corpus's tokenizer, so leave --vocab-size out.")
    pair = PairFields.of_flags(query, target, negatives or (), (query_prompt, document_prompt), text_field)
    runner = chosen_executor(executor and executor.value, workers, shard)
    collective = runner.collective
    files = collective.run_on_rank0(lambda: find_inputs(inputs, exclude=out))
    benchmarks = collective.run_on_rank0(lambda: find_inputs(decontaminate or ()))
    given = collective.run_on_rank0(lambda: _load_tokenizer(tokenizer) if tokenizer else None)
    options = ReadOptions(encoding, file_format.value, documents.value, text_field, separator, pair=pair)
    segmenter = collective.run_on_all(ChineseSegmenter) if chinese_words else None
    size = 32000 if vocab_size is None else vocab_size
    job = Preparation(
        files,
        out,
        given,
        size,
        options,
        valid_fraction,
        skip_bad,
        segmenter,
        applies_chat_template=not no_chat_template,
        keeps_special=keep_special_tokens,
        curation=Curation(cast(Any, deduplicate and deduplicate.value), benchmarks, filters or ()),
        appends=append,
    )
    if not (manifest := job.run(runner)):
        text = f"Task {shard} is done. The last of the others finishes {out}."
        print_result({"finished": False, "out": str(out)}, text, as_json)
    elif collective.rank == 0:
        sizes = {"document": manifest.documents, "token": manifest.tokens, "shard": len(manifest.shards)}
        text = f"{', '.join(counted(size, noun) for noun, size in sizes.items())} in {out}"
        if chats := manifest.chats:
            text += f", with {counted(chats.reply_tokens, 'token')} in the replies of {counted(chats.count, 'chat')}"
        counts = manifest.model_dump(exclude={"shards"}) | {"shards": len(manifest.shards), "out": str(out)}
        print_result(counts | {"finished": True}, text, as_json)


def _load_tokenizer(name: str) -> "ModelTokenizer":
    """transformers spends half of its start on torch, if it finds that. So it runs in a process that has none."""
    from maskwork.data_pipeline.loader.workers.process import Parent, Worker
    from maskwork.data_pipeline.tokenizer.loading import (
        is_published,
        load_tokenizer,
        require_tokenizer,
        tokenizer_folder,
    )
    from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer

    if not (folder := tokenizer_folder(name)):
        return ModelTokenizer(load_tokenizer(name))
    require_tokenizer(folder, name)

    def without_torch(parent: Parent) -> None:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        parent.send(ModelTokenizer.load(folder))

    if "torch" not in sys.modules and is_published(folder):
        with suppress(UserError), closing(Worker(without_torch)) as worker:  # Some model's settings may need torch.
            tokenizer: ModelTokenizer = worker.receive()
            return tokenizer
    return ModelTokenizer.load(folder)


@app.command()
def verify(folder: Folder, as_json: JsonOption = False) -> None:
    """Check every shard against the manifest."""
    from maskwork.data_pipeline.corpus import Corpus
    from maskwork.monitoring.progress import ProgressDisplay

    corpus = Corpus(folder)
    shards = corpus.manifest.shards
    with closing(ProgressDisplay("Verifying", sum(shard.bytes for shard in shards))) as progress:
        problems = corpus.verify(progress.advance)
    if problems:
        advice = f"{len(problems)} of {len(shards)} shards are bad. Copy them again, or prepare the text anew."
        raise UserError("\n".join([*problems, advice]))
    counts = {"shards": len(shards), "tokens": corpus.manifest.tokens}
    print_result(counts, f"Checked {counted(len(shards), 'shard')}: the corpus is whole.", as_json)


@app.command()
def dump(folder: Folder) -> None:
    """Print all documents back, as JSON lines. A chat also lists its replies."""
    from maskwork.data_pipeline.corpus import Corpus

    write = sys.stdout.write
    for parts in Corpus(folder).marked_documents():
        replies = []
        write('{"text": "')
        for is_reply, run in groupby(parts, key=itemgetter(1)):
            texts = (text for text, _ in run)
            if is_reply:
                replies.append("".join(texts))
            for text in replies[-1:] if is_reply else texts:
                write(json.dumps(text)[1:-1])
        write(f'", "replies": {json.dumps(replies)}}}\n' if replies else '"}\n')


@app.command()
def preview(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a preset; with --step, a run.")],
    overrides: Overrides = None,
    step: Annotated[
        int | None, count_option(help="Show the rows that the run trained on at this step, with their documents.")
    ] = None,
    count: Annotated[
        int | None,
        count_option(help="How many examples. Of a step: those of the highest losses.", show_default="3, or all"),
    ] = None,
    phase: Annotated[int | None, count_option(help="Of which phase, counted from 1; by default the first.")] = None,
    allowed: Annotated[
        list[str] | None,
        typer.Option(
            "--import", metavar="MODULE:NAME", help="Let this objective or family, which the file names, run."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show examples as the objective makes them, or the rows of one step of a run."""
    from maskwork.launcher.preview import as_lines, first_examples
    from maskwork.launcher.step_preview import describe_step, examples_of_step

    if step and phase:
        raise UserError("Give --step or --phase, not both: a step has its phase.")
    if step:
        found = examples_of_step(config, step, overrides or (), allowed or (), count)
        print_result(found, describe_step(found), as_json)
    else:
        examples = first_examples(config, overrides or (), allowed or (), count or 3, phase)
        print_result({"examples": examples}, "\n\n".join(as_lines(each.items()) for each in examples), as_json)
