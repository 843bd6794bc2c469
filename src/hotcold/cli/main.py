"""The `hotcold` command: its subcommands, and one line for every mistake."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from hotcold.cli import doctor, inspect, models, plan, reports, run, serve
from hotcold.cli.output import printable
from hotcold.errors import Error
from hotcold.progress import say

app = typer.Typer(
    help="Run large language models on an ordinary PC, reading only the weights they need.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run", short_help="Answer a prompt, or chat.")(run.run)
app.command("serve", short_help="Serve an OpenAI-compatible API and a chat page.")(serve.serve)
app.command("prepare", short_help="Pack a model and measure its sparsity levels.")(models.prepare)
app.command("plan", short_help="Show what goes on the GPU, and predict the speed.")(plan.plan)
app.command("bench", short_help="Time prefill and decode.")(reports.bench)
app.command("eval", short_help="Measure quality against the source model.")(reports.evaluate)
app.command("inspect", short_help="Show each layer's sparsity and predictor.")(inspect.inspect)
app.command("list")(models.list_models)
app.command("rm")(models.remove)
app.command("doctor", short_help="Report the CPU and the GPU, and check the GPU.")(doctor.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # slow to import

        print(f"hotcold {version('hotcold')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    _set_up_streams()
    try:
        with _unwinding_on_sigterm():
            status = app(list(arguments) or ["--help"], prog_name="hotcold", standalone_mode=False)
        sys.stdout.flush()  # here, where a failure can still be reported
        return status or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Error as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory")
    except OSError as error:
        _drop_unwritable_output()
        return 1 if isinstance(error, BrokenPipeError) else _fail(str(error))
    except Exception as error:
        # Typer's usage errors have no public base class.
        if not hasattr(error, "format_message"):
            raise
        return _fail(error.format_message(), status=2)


def _set_up_streams() -> None:
    # Python has None for a closed stream, and would print stderr's lines to stdout instead.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w", errors="replace"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="replace")  # whatever the terminal can show
        else:  # UTF-8 whatever the locale, and a path's own bytes
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """`kill` and `timeout` then leave no partial file, as Ctrl-C leaves none."""
    if threading.current_thread() is not threading.main_thread():  # only it may set handlers
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _drop_unwritable_output() -> None:
    """It would fail again, noisily, when Python exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, status: int = 1) -> int:
    say("hotcold: " + printable(" ".join(message.splitlines())))
    return status
