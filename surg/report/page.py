"""Renders a report as one HTML file, whose Content-Security-Policy forbids any request."""

import base64
import hashlib
from itertools import combinations
from pathlib import Path
from statistics import fmean

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from surg import __version__
from surg.progress import duration
from surg.report import charts
from surg.report.contents import ReportContents
from surg.report.formatting import count_states, format_short
from surg.report.importance import MIN_IMPORTANCE_TRIALS, parameter_importance
from surg.report.sharing import stage_sharing
from surg.search.verdicts.comparison import Comparison, format_signed

TEMPLATES = Path(__file__).with_name("templates")
MAX_FAILURES_SHOWN = 10


def as_html(contents: ReportContents) -> bytes:
    trials = contents.trials
    importance = parameter_importance(trials)
    keys_by_importance = list(importance.shares) if importance else []
    pairs = charts.surface_pairs(trials, keys_by_importance)
    objective_pairs = list(combinations(trials.objectives, 2)) if trials.front else []
    failures = [row for row in trials.rows if row.error]
    script = (TEMPLATES / "sort.js").read_text("utf-8")
    template = _environment().get_template("page.html")
    page = template.render(
        contents=contents,
        trials=trials,
        winner=trials.find_complete(trials.winner),
        baseline=trials.find_complete(0),
        states=count_states(row.state for row in trials.rows),
        failures=failures[-MAX_FAILURES_SHOWN:],
        progress=charts.plot_progress(trials) if len(trials.ranked) > 1 else None,
        fronts=[charts.plot_pareto_front(trials, *pair) for pair in objective_pairs],
        importance=importance,
        min_importance_trials=MIN_IMPORTANCE_TRIALS,
        surfaces={title: charts.plot_surface(contents, pair) for pair, title in pairs.items()},
        sharing=stage_sharing(trials.rows, contents.stage_seconds, trials.winner),
        script=script,
        script_digest=_base64(hashlib.sha256(script.encode()).digest()),
        version=__version__,
    )
    return page.encode("utf-8", "replace")


def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": _base64,
        "short": format_short,
        "duration": _format_duration,
        "gain": "{:+z.2f}".format,
        "mean": fmean,
        "points": "{:.2f}".format,
        "signed_points": format_signed,
        "interval_positions": _interval_positions,
    }
    return environment


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else duration(seconds)


def _interval_positions(comparison: Comparison) -> dict[str, float] | None:
    """Return where to draw the gain and its bounds, in percent of an axis centred on zero."""
    verdict = comparison.verdict
    if verdict is None or verdict.low is None or verdict.high is None:
        return None
    largest_bound = max(abs(verdict.low), abs(verdict.high))
    if not largest_bound:
        return None
    values = {"low": verdict.low, "gain": verdict.gain, "high": verdict.high}
    # 42% to each side leaves room for the bounds' labels.
    return {name: round(50 + 42 * value / largest_bound, 1) for name, value in values.items()}
