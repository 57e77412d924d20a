"""`vllm-weft tune`: finds the token range in which each pass is faster, and prints the settings."""

import json
import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_weft.benchmark.machine import Machine
from vllm_weft.benchmark.shapes import resolve_model
from vllm_weft.cli import common

if TYPE_CHECKING:
    from vllm_weft.benchmark.tuning import TuningResult


def tune(
    context: typer.Context,
    model: common.Model,
    passes: Annotated[
        list[str] | None,
        typer.Option("--pass", help="Tune only this pass. It may be repeated."),
    ] = None,
    tokens: Annotated[str, typer.Option(help="The token counts.")] = "1,4,16,64,256,1024,2048",
    layers: common.Layers = None,
    rounds: common.Rounds = 9,
    as_json: common.AsJson = False,
    verbose: common.Verbose = False,
) -> None:
    """Time each pass enabled against disabled for MODEL, and print the VLLM_WEFT_* settings.

    Two engines run concurrently; `--layers` makes a large model fit. Any other option is one of
    vLLM's engine flags, such as `-tp 2`.
    """
    token_counts = common.parse_token_counts(tokens)
    requested_spec = common.create_engine_spec(context, model, verbose)
    with common.command_context(verbose=verbose) as progress:
        spec = resolve_model(requested_spec, layers)
        machine = Machine.detect()
        from vllm_weft.benchmark import tuning

        names = common.parse_choices(passes, tuning.get_pass_names(), "--pass")
        results = tuning.Tuner(machine, token_counts, rounds, progress).run(spec, names)
        variables = tuning.recommend_settings(results)
    if as_json:
        fields = {"passes": [result.to_json() for result in results], "settings": variables}
        print(json.dumps({"model": model, "machine": vars(machine), **fields}))
        return
    Console().print(_render_table(f"{model} on {machine}", results))
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    print("\n".join(lines) or "No pass made a significant difference. Keep the defaults.")


def _render_table(title: str, results: "list[TuningResult]") -> Table:
    table = common.create_table(title, "Pass", "Speedup (quartiles)", "Conclusion")
    for result in results:
        measurements = [
            "{3:>5} tokens: {1:.2f}x ({0:.2f} to {2:.2f})".format(
                *measurement.speedup_quartiles, measurement.num_tokens
            )
            for measurement in result.measurements
        ]
        table.add_row(
            *map(Text, (result.name, "\n".join(measurements), _format_conclusion(result)))
        )
    return table


def _format_conclusion(result: "TuningResult") -> str:
    if result.skip_reason:
        return f"not timed: {result.skip_reason}"
    if result.profitable_range:
        return f"faster for {result.profitable_range} tokens"
    return "not faster" if result.is_significant else "no significant difference"
