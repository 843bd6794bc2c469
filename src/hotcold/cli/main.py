"""The `hotcold` process: its exit status, and one line for every mistake.

Until `main` runs, Ctrl-C gives a traceback, so this module imports nothing slow.
"""

import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from hotcold.errors import Error
from hotcold.progress import say
from hotcold.system.console import drop_unwritable_output, set_up_streams
from hotcold.system.process import TERMINATE, keep_full_speed, on_signal

_INTERRUPTED = 128 + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    # There is nothing to clean up yet, and an import can turn KeyboardInterrupt into other errors.
    with on_signal(signal.SIGINT, lambda: os._exit(_INTERRUPTED)):
        import typer

        from hotcold.cli.commands import app

        arguments = sys.argv[1:] if arguments is None else arguments
        set_up_streams()
        keep_full_speed(os.getpid())
    try:
        # `kill` and `timeout` then leave no partial file, as Ctrl-C leaves none.
        with on_signal(TERMINATE, lambda: sys.exit(128 + signal.SIGTERM)):
            status = app(list(arguments) or ["--help"], prog_name="hotcold", standalone_mode=False)
        sys.stdout.flush()  # here, where a failure can still be reported
        return status or 0
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except Error as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory")
    except OSError as error:
        drop_unwritable_output()
        return 1 if isinstance(error, BrokenPipeError) else _fail(str(error))
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            return _INTERRUPTED  # in a late import, such as that of a compiled module
        # Typer's usage errors have no public base class.
        if not hasattr(error, "format_message"):
            raise
        return _fail(_usage_message(error), status=2)


def _usage_message(error: Any) -> str:
    """For an unknown flag, Typer's own message offers whichever are least unlike it."""
    if not (hasattr(error, "possibilities") and hasattr(error, "option_name") and error.ctx):
        return str(error.format_message())
    from hotcold.cli.spelling import nearest

    parameters = error.ctx.command.get_params(error.ctx)
    flags = [f for p in parameters for f in (*p.opts, *p.secondary_opts) if f.startswith("--")]
    near = nearest(error.option_name, flags)
    advice = f"did you mean {near}?" if near else "see --help"
    return f"this command has no flag {error.option_name}: {advice}"


def _fail(message: str, status: int = 1) -> int:
    say("hotcold: " + " ".join(message.splitlines()))
    return status
