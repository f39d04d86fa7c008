"""The `semidet` command. Each subcommand parses its arguments, calls its Python function and prints."""

import gc
import io
import sys
from typing import Annotated

import typer

from semidet import __version__
from semidet.cli.autolabel import autolabel
from semidet.cli.check import check
from semidet.cli.command import Command
from semidet.cli.crossval import crossval
from semidet.cli.demo import demo
from semidet.cli.error_messages import format_error
from semidet.cli.evaluate import evaluate
from semidet.cli.export import export
from semidet.cli.mark_reviewed import mark_reviewed
from semidet.cli.option_names import FORMATTER, translate_argument_names
from semidet.cli.predict import predict
from semidet.cli.suggest import suggest
from semidet.cli.train import train
from semidet.cli.train_options import format_common_settings
from semidet.utils.logger import STDERR_HANDLER, setup_logging

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for function in (demo, check, train, evaluate, crossval, predict, autolabel, suggest, mark_reviewed, export):
    # The default help would truncate the summary and wrap the example. "\b" disables wrapping.
    summary, _, example = str(function.__doc__).partition("Example:")
    app.command(
        "eval" if function is evaluate else function.__name__.replace("_", "-"),
        cls=Command,
        summary=summary.strip(),
        description=f"{summary.strip()}\n\n\b\nExample: {example.strip()}",
        epilog=format_common_settings() if function in (train, crossval) else None,
    )(function)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"semidet {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, description="Show the version and exit.")
    ] = False,
) -> None:
    """Semi-supervised object detection on torchvision. `semidet COMMAND --help` shows an example."""


def main() -> None:
    """Run the command in `sys.argv`. An error that the user can fix prints one message and exits with 2."""
    # Garbage collection during the import of torch slows a short command. Skipping the collection at exit
    # too, with gc.freeze, would make Triton print a page of leak warnings.
    gc.set_threshold(10_000, 10, 100)
    setup_logging()
    STDERR_HANDLER.setFormatter(FORMATTER)
    # Characters that the terminal's encoding lacks are escaped instead of raising an error.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="semidet")
    except Exception as error:
        if (message := format_error(error)) is None:
            raise
        print(f"Error: {translate_argument_names(message)}", file=sys.stderr)
        sys.exit(2)
    finally:
        FORMATTER.options = ()
