"""Defines a check and its result, and runs a set of checks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from surg.errors import UserError
from surg.redact import without_credentials


@dataclass(frozen=True)
class CheckResult:
    state: Literal["ok", "warning", "problem"]
    found: str  # what the check saw
    fix: str = ""  # what the user can do about it


@dataclass(frozen=True)
class Check:
    run: Callable[[], CheckResult]
    fix: str  # shown if `run` raises


def run_checks(checks: dict[str, Check]) -> dict[str, CheckResult]:
    """Run each check, and return the results by topic, with credentials hidden.

    A check that raises is reported as a problem, so that one run shows everything to fix.
    """
    results = {}
    for topic, check in checks.items():
        try:
            result = check.run()
        except UserError as error:
            result = CheckResult("problem", str(error), check.fix)
        except Exception as error:  # a broken installation can raise anything
            first_line = str(error).strip().partition("\n")[0]
            result = CheckResult("problem", f"{type(error).__name__}: {first_line}", check.fix)
        results[topic] = replace(result, found=without_credentials(result.found))
    return results


def has_problem(results: dict[str, CheckResult]) -> bool:
    return any(result.state == "problem" for result in results.values())


def results_as_json(results: dict[str, CheckResult]) -> dict[str, Any]:
    """Return what `--json` prints. Scripts read these keys, so they must not change."""
    checks = {
        topic: {"state": result.state, "found": result.found, "mend": result.fix}
        for topic, result in results.items()
    }
    return {"ok": not has_problem(results), "checks": checks}
