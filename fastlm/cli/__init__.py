"""The `fastlm` command.

Command modules import PyTorch inside their functions, so that `--help` answers at once. A command reports a
user's mistake by raising ValueError or OSError.
"""

import io
import re
import sys
from collections.abc import Sequence

import typer

from fastlm.cli import finetune, gradflow, inference, info, training

app = typer.Typer(
    help="Train and use ELMo, GPT and BERT, built from fused layers.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    result_callback=lambda _: sys.stdout.flush(),  # here, and not at exit, typer hushes a closed pipe
)
app.command()(training.demo)
app.command()(info.info)
app.command()(gradflow.gradflow)
app.command()(training.train)
for command in inference.COMMANDS:
    app.command()(command)
app.command()(finetune.finetune)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(arguments or ["--help"], prog_name="fastlm", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _refuse(f"{error.format_message()} (see --help)", status=2)
    except OSError as error:
        return _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ValueError as error:
        return _refuse(str(error))
    except (MemoryError, RuntimeError) as error:
        # PyTorch's allocator on the CPU raises a plain RuntimeError.
        if not isinstance(error, MemoryError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        return _refuse("out of memory; try a smaller model, batch or input")


def _refuse(message: str, status: int = 1) -> int:
    try:
        sys.stdout.flush()
    except OSError:  # Python would report a full disk again at exit
        sys.stdout = io.StringIO()
    print("fastlm:", *(line.strip() for line in message.splitlines()), file=sys.stderr)
    return status
