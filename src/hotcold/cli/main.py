"""The `hotcold` command: its subcommands, and one line for every mistake."""

import io
import os
import sys
from collections.abc import Sequence

import typer

from hotcold.cli import models, reports, run
from hotcold.errors import Error
from hotcold.progress import say

app = typer.Typer(
    help="Run large language models on an ordinary PC, reading only the weights they need.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.run)
app.command("prepare")(models.prepare)
app.command("bench")(reports.bench)
app.command("eval")(reports.evaluate)
app.command("list")(models.list_models)
app.command("rm")(models.remove)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or pipe gets UTF-8 whatever the locale; a terminal gets what it can show.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        return app(list(arguments) or ["--help"], prog_name="hotcold", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Error as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory")
    except OSError as error:
        # The unwritten output would fail again, noisily, when Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail(str(error))
    except Exception as error:
        # Typer's usage errors have no public base class.
        if not hasattr(error, "format_message"):
            raise
        return _fail(error.format_message(), status=2)


def _fail(message: str, status: int = 1) -> int:
    say("hotcold: " + " ".join(message.splitlines()))
    return status
