"""Options, argument parsing, the progress bar and error handling that the commands share."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import typer
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_weft import settings
from vllm_weft.benchmark.engine import EngineFlagError, EngineSpec
from vllm_weft.benchmark.machine import PluginOffError
from vllm_weft.benchmark.process import EngineError
from vllm_weft.benchmark.results import ProgressCallback
from vllm_weft.benchmark.shapes import SHAPES
from vllm_weft.extensions import ExtensionError

Model = Annotated[
    str,
    typer.Argument(
        help="A model's name or directory, as for `vllm serve`, or one of these shapes, which get "
        f"random weights: {', '.join(SHAPES)}."
    ),
]
Layers = Annotated[
    int | None, typer.Option(min=1, help="Truncate to this many layers, with random weights.")
]
Rounds = Annotated[int, typer.Option(min=2, help="The number of timing rounds per case.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show vLLM's log.")]


def create_engine_spec(context: typer.Context, model: str, verbose: bool) -> EngineSpec:
    """Options that the command does not define are passed to vLLM."""
    if model.startswith("-"):
        raise typer.BadParameter(
            f"got {model!r}; put the model before vLLM's flags", param_hint="MODEL"
        )
    return EngineSpec(model, context.args, verbose=verbose)


def parse_token_counts(text: str) -> list[int]:
    items = text.replace(",", " ").split()
    if not items or not all(item.isdecimal() and int(item) for item in items):
        cause = f"{text!r} is not a list of positive integers, as in 1,16,256"
        raise typer.BadParameter(cause, param_hint="--tokens")
    return sorted(set(map(int, items)))


def parse_choices(
    arguments: Iterable[str] | None, allowed: Sequence[str], option: str
) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower().replace("-", "_") for name in arguments or ()))
    for name in set(names) - set(allowed):
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(allowed)}", param_hint=option)
    return names


def create_table(title: str, *columns: str, numeric_columns: Sequence[str] = ()) -> Table:
    """Columns that are also in `numeric_columns` are right-aligned."""
    result = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for name in columns:
        result.add_column(
            Text(name), justify="right" if name in numeric_columns else "left", overflow="fold"
        )
    return result


@contextlib.contextmanager
def redirect_library_output() -> Iterator[None]:
    """Redirect standard output, including vLLM's log, to standard error."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    with contextlib.redirect_stdout(sys.stderr):
        yield


def _validate_settings() -> None:
    """Also checks the names of passes, ops and backends, importing them only if one is named."""
    settings.validate()
    if settings.PASSES.get() or settings.RANGES.get():
        from vllm_weft.compilation import pass_registry

        pass_registry.validate_pass_choices(pass_registry.get_known_passes())
    if settings.BACKEND.get():
        from vllm_weft.ops.registry import get_backend_choices

        get_backend_choices()


@contextlib.contextmanager
def command_context(*, verbose: bool = False) -> Iterator[ProgressCallback]:
    """Validate the settings and show a progress bar. A user error exits with its message."""
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        refresh_per_second=2,  # Rendering shares the CPU with the benchmark.
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("loading", total=None)
    try:
        with redirect_library_output(), bar:
            _validate_settings()
            yield lambda description, completed, total: bar.update(
                task, description=description, completed=completed, total=total or None
            )
    except (settings.SettingError, ExtensionError, PluginOffError, EngineFlagError) as error:
        console.print(Text(str(error), "red"), soft_wrap=True)
        raise typer.Exit(2) from None
    except EngineError as error:
        console.print(Text(f"vLLM failed: {error}", "red"), soft_wrap=True)
        if not verbose:
            console.print("--verbose shows its log.")
        raise typer.Exit(1) from None
