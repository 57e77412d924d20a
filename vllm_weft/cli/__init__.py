"""The `vllm-weft` command. It imports neither torch nor vLLM until a command needs them."""

import typer

from vllm_weft.cli import bench, doctor, explain, tune

_ACCEPT_VLLM_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(
    help="Inspect, benchmark and tune the vllm-weft plugin.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(doctor.doctor)
app.command(context_settings=_ACCEPT_VLLM_FLAGS)(explain.explain)
app.command(context_settings=_ACCEPT_VLLM_FLAGS)(tune.tune)

_bench = typer.Typer(help="Time ops or a model, with and without the plugin.", no_args_is_help=True)
_bench.command("ops")(bench.bench_ops)
_bench.command("model", context_settings=_ACCEPT_VLLM_FLAGS)(bench.bench_model)
app.add_typer(_bench, name="bench")


def main() -> None:
    app()
