"""The subcommands of `hotcold`."""

from functools import partial
from typing import Annotated

import typer

from hotcold.cli import doctor, inspect, llama_flags, models, plan, reports, run, serve

app = typer.Typer(
    help="Run large language models on an ordinary PC, reading only the weights they need.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
command = partial(app.command, cls=llama_flags.Command)
command("run", short_help="Answer a prompt, or chat.")(run.run)
command("serve", short_help="Serve an OpenAI-compatible API and a chat page.")(serve.serve)
command("prepare", short_help="Pack a model and measure its sparsity levels.")(models.prepare)
command("pull", short_help="Another name for prepare.")(models.prepare)
command("plan", short_help="Show where the weights lie, and predict the speed.")(plan.plan)
command("bench", short_help="Time prefill and decode.")(reports.bench)
command("eval", short_help="Measure quality against the source model.")(reports.evaluate)
command("inspect", short_help="Show each layer's sparsity and predictor.")(inspect.inspect)
command("list")(models.list_models)
command("rm")(models.remove)
command("doctor", short_help="Report the CPU and the GPU, and check the GPU.")(doctor.doctor)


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
