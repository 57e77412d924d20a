"""Runs the `vllm-weft` command in this process."""

from typer.testing import CliRunner

from vllm_weft.cli import app

# Text that rich would parse as markup, and matplotlib as a formula.
MARKUP = "[/bold] [red]$\\text{$"


def invoke(*arguments, **env):
    # Setting VLLM_LOGGING_STREAM keeps the command from leaking its default into os.environ.
    env = {"COLUMNS": "200", "VLLM_LOGGING_STREAM": "ext://sys.stderr", **env}
    return CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
