"""The `maskwork` command."""

import sys
from typing import Annotated

import typer

from maskwork.errors import UserError
from maskwork.launcher.console import start_logging

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _start(local_rank: Annotated[int, typer.Option("--local_rank", "--local-rank", hidden=True)] = 0) -> None:
    """Pretrain XLNet, T5, UniLM, BERT, GPT and ELMo: the same run on any layout."""
    # `deepspeed` passes --local_rank, and sets LOCAL_RANK too, which is what we read.
    start_logging()


def main() -> None:
    try:
        app(prog_name="maskwork")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
