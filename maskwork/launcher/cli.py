"""The `maskwork` command. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
import os
import sys
import time
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from maskwork.distributed.collective import ReportedElsewhere
from maskwork.errors import RunFailed, UserError, exit_status
from maskwork.io.log import print_log
from maskwork.launcher.commands import data, inspect, model, tasks, tokenizer, train
from maskwork.launcher.console import flush_log, start_logging
from maskwork.version import __version__


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """The parser's messages repeat the arguments that it does not understand, which may be URLs with secrets."""
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            from maskwork.config.urls import redact_url

            error.message = redact_url(error.message)
            raise


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
data.app.command()(tokenizer.extend_tokenizer)
app.add_typer(data.app, name="data")
for command in (
    train.train,
    inspect.status,
    inspect.presets,
    inspect.plan,
    inspect.report,
    inspect.doctor,
    model.export,
    model.align,
    tasks.finetune,
    tasks.evaluate,
    tasks.predict,
    model.generate,
    model.embed,
    tasks.attack,
    tasks.harden,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"maskwork {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    local_rank: Annotated[int, typer.Option("--local_rank", "--local-rank", hidden=True)] = 0,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Pretrain ModernBERT, Llama, XLNet, T5, UniLM, BERT, GPT and ELMo: the same run on any layout."""
    # `deepspeed` passes --local_rank, and sets LOCAL_RANK too, which is what we read.
    from maskwork.config.urls import forget_secrets

    forget_secrets()
    start_logging()


def _exit_without_teardown(statuses: list[int]) -> None:
    """A thread that still waits for a failed peer may wake during Python's teardown, and abort with another status."""
    if statuses:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(statuses[0])


def main() -> None:
    of_failed_rank: list[int] = []
    atexit.register(_exit_without_teardown, of_failed_rank)  # Handlers that are registered later run before it.
    atexit.register(gc.freeze)  # The teardown would spend half a second on searching torch's modules for cycles.
    try:
        app(prog_name="maskwork")
    except (UserError, RunFailed) as error:
        if isinstance(error, ReportedElsewhere) or (isinstance(error, RunFailed) and int(os.environ.get("RANK", 0))):
            time.sleep(1)  # A launcher ends all ranks when one exits, perhaps before the first has spoken.
        else:
            print_log(f"error: {error}")
        status = exit_status(error)
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized() and dist.get_world_size() > 1:
            of_failed_rank.append(status)
        sys.exit(status)
    finally:
        flush_log()
