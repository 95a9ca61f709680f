"""`surg doctor` and `surg settings`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from surg.cli.output import JsonOption, print_json

if TYPE_CHECKING:
    from surg.doctor.installation import CheckResult


def doctor(as_json: JsonOption = False) -> None:
    """Check versions, devices, storage, tracking and the cluster, and say how to mend each."""
    from surg.doctor.installation import examine

    report_findings(examine(), as_json)


def report_findings(findings: "dict[str, CheckResult]", as_json: bool) -> None:
    healthy = all(finding.state != "problem" for finding in findings.values())
    if as_json:
        print_json({"ok": healthy, "checks": {k: asdict(v) for k, v in findings.items()}})
    else:
        for topic, finding in findings.items():
            print(f"{finding.state:<8} {topic}: {finding.found}")
            if finding.mend:
                print(f"{'':<8} Mend: {finding.mend}")
    raise typer.Exit(0 if healthy else 1)


def settings() -> None:
    """Print every key of the recipes and of search spaces, with its values and meaning."""
    from surg.settings_page import settings_page

    print(settings_page(), end="")
