"""`vllm-weft doctor`: whether the plugin works here, and the fix if it does not."""

import itertools
import json
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.text import Text

from vllm_weft.cli import common

if TYPE_CHECKING:
    from vllm_weft.cli.diagnostics import Finding


def doctor(as_json: common.AsJson = False) -> None:
    """Check the platform, versions, settings and kernels. Exits with 1 if a check fails."""
    with (
        common.redirect_library_output(),
        Console(stderr=True).status("Checking. Kernels may need compiling."),
    ):
        from vllm_weft.cli import diagnostics

        findings = list(diagnostics.run_checks())
    problems = [finding for finding in findings if finding.fix]
    if as_json:
        print(json.dumps({"ok": not problems, "findings": [vars(finding) for finding in findings]}))
    else:
        _print_findings(Console(), findings)
    raise typer.Exit(bool(problems))


def _print_findings(console: Console, findings: "list[Finding]") -> None:
    for section, group in itertools.groupby(findings, lambda finding: finding.section):
        table = common.create_table(section, "", "", "")
        table.show_header = False
        for finding in group:
            cells = map(Text, (finding.name, finding.value, finding.note))
            table.add_row(*cells, style="red" if finding.fix else None)
        console.print(table)
    problems = [finding for finding in findings if finding.fix]
    for finding in problems:
        message = Text.assemble(
            (f"{finding.name}: ", "bold red"), finding.note, f"\n  Fix: {finding.fix}"
        )
        console.print(message, soft_wrap=True)
    if not problems:
        console.print("No problems found.", style="green")
