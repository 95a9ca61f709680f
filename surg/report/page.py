"""One HTML page that stands alone. Its own policy forbids it any request."""

import base64
import hashlib
from itertools import combinations
from pathlib import Path
from statistics import fmean

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from surg import __version__
from surg.progress import duration
from surg.report import charts
from surg.report.contents import Contents
from surg.report.importance import FEWEST_TRIALS, parameter_importance
from surg.report.sharing import stage_sharing
from surg.report.wording import brief, count_states
from surg.search.verdicts.comparison import Comparison, signed

TEMPLATES = Path(__file__).with_name("templates")
FAILURES_SHOWN = 10


def as_html(contents: Contents) -> bytes:
    trials = contents.trials
    importance = parameter_importance(trials)
    pairs = charts.surface_pairs(trials, list(importance.shares) if importance else [])
    script = (TEMPLATES / "sort.js").read_text("utf-8")
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": _base64,
        "brief": brief,
        "duration": _duration,
        "gain": "{:+z.2f}".format,
        "mean": fmean,
        "points": "{:.2f}".format,
        "signed": signed,
        "ruler": _ruler,
    }
    page = environment.get_template("page.html").render(
        contents=contents,
        trials=trials,
        winner=trials.numbered(trials.winner),
        published=trials.numbered(0),
        states=count_states(row.state for row in trials.rows),
        failures=[row for row in trials.rows if row.error][-FAILURES_SHOWN:],
        progress=charts.progress(trials) if len(trials.ranked) > 1 else None,
        fronts=[
            charts.pareto(trials, *pair)
            for pair in combinations(trials.objectives, 2)
            if trials.front
        ],
        importance=importance,
        fewest_for_importance=FEWEST_TRIALS,
        surfaces={title: charts.surface(contents, pair) for pair, title in pairs.items()},
        sharing=stage_sharing(trials.rows, contents.stage_seconds, trials.winner),
        script=script,
        script_digest=_base64(hashlib.sha256(script.encode()).digest()),
        version=__version__,
    )
    return page.encode("utf-8", "replace")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else duration(seconds)


def _ruler(judgement: Comparison) -> dict[str, float] | None:
    """Where the interval lies on a line with zero in its middle, in percent of that line."""
    verdict = judgement.verdict
    if verdict is None or verdict.low is None or verdict.high is None:
        return None
    if not (reach := max(abs(verdict.low), abs(verdict.high))):
        return None
    marks = {"low": verdict.low, "gain": verdict.gain, "high": verdict.high}
    return {name: round(50 + 42 * value / reach, 1) for name, value in marks.items()}
