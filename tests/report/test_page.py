"""Tests of the HTML report, in a real browser."""

import shlex
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

import surg
from surg.execution.task import Outcome
from surg.report.contents import ReportContents
from surg.report.page import as_html
from surg.search.record import open_as_driver, open_sweep
from tests.report.sweeps import (
    FUSION_PARAMS,
    HOSTILE_NAMES,
    fake_table,
    make_definition,
    run_trials,
)

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if program is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS, timeout=0)


@pytest.fixture
def show(browser, tmp_path):
    """Return a function that opens the report of a sweep, given its name or its contents.

    The test fails if a page makes a request, opens a dialog, or writes to the console.
    """
    path = tmp_path / "report.html"
    problems = []

    def on_request(request):
        if not request.url.startswith(("data:", path.as_uri())):
            problems.append(request.url)

    def on_dialog(dialog):
        problems.append(dialog.message)
        dialog.dismiss()

    page = browser.new_page()
    page.set_default_timeout(0)  # the machine may be busy
    page.on("request", on_request)
    page.on("dialog", on_dialog)
    page.on("console", lambda message: problems.append(message.text))  # includes CSP violations
    page.on("pageerror", lambda error: problems.append(error))

    def open_report(source, **options):
        if isinstance(source, ReportContents):
            path.write_bytes(as_html(source))
        else:
            surg.write_report(source, path, **options)
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert not problems


def column(page, table, position):
    """Return the text of a table's column. The first one has position 1."""
    return page.locator(f"#{table} tbody td:nth-child({position})").all_text_contents()


@pytest.mark.slow
def test_a_real_sweeps_page_has_every_section(sweeps, show):
    page = show("main")
    summary = surg.status("main")
    verdict = page.locator(".verdict h2, .verdict h2 + p").all_text_contents()
    assert " ".join(verdict) == summary["verdict"]["text"]

    values = sorted((trial["value"] for trial in summary["trials"]), reverse=True)
    assert column(page, "leaderboard", 2) == [f"{value:.2f}" for value in values]
    winner_cell = page.locator("#leaderboard tr.winner td").first
    assert winner_cell.get_attribute("data-key") == str(summary["best"]["number"])
    for descending in (False, True):
        page.get_by_role("button", name="trial").click()
        numbers = page.eval_on_selector_all("td[data-key]", "all => all.map(td => +td.dataset.key)")
        assert numbers == sorted(range(len(FUSION_PARAMS)), reverse=descending)

    assert "best so far" in page.text_content("#progress svg")
    assert set(column(page, "importance", 1)) == {"fuse.top_k", "fuse.lambda"}
    assert page.locator(".surface h3").all_text_contents() == ["top-k × λ"]
    assert column(page, "classes", 1) == ["background", *HOSTILE_NAMES]
    compared = summary["trials"][summary["verdict"]["trial"]]
    baseline = summary["trials"][0]
    for position, trial in ((3, baseline), (4, compared)):
        scores = [trial["metrics"][f"val/iou/{name}"] for name in ["background", *HOSTILE_NAMES]]
        assert column(page, "classes", position) == [f"{score:.2f}" for score in scores]

    assert "holds frames of the dataset" in page.text_content("header")
    assert page.eval_on_selector_all("img", "all => all.map(img => img.naturalWidth)") == [192] * 8
    captions = page.locator("#frames figcaption").all_text_contents()
    scores = [float(caption.rpartition(" ")[2]) for caption in captions]
    best, worst = scores[:4], scores[4:]
    assert best + worst[::-1] == sorted(scores, reverse=True) and best[0] > worst[0]
    assert all(caption.startswith("val") for caption in captions)

    shared, own = page.locator(".stage").all_text_contents()
    assert "data → memory → base" in shared and "12 trials" in shared and "fuse → evaluate" in own
    assert shlex.split(page.text_content("#command"))[:3] == ["surg", "run", "surgcss"]
    for width in (1280, 380):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_names_stay_text_in_tables_and_charts(show):
    metric = f"val/iou/{HOSTILE_NAMES[2]}"
    other_metric = HOSTILE_NAMES[1]
    x_key = HOSTILE_NAMES[0]
    y_key = f"$x^2$ {HOSTILE_NAMES[5]}"
    trials = fake_table(
        [
            ({x_key: n % 4 + 1, y_key: n // 4 + 1, "choice": HOSTILE_NAMES[n % 6]}, n * 1.0)
            for n in range(12)
        ],
        metric,
        sweep=HOSTILE_NAMES[1],
        dataset=HOSTILE_NAMES[0],
        objectives={metric: 1, other_metric: -1},
        front=[0, 11],
    )
    rows = [
        replace(
            row,
            metrics=row.metrics | {other_metric: row.number},
            stages={x_key: "key"},
            error=other_metric,
        )
        for row in trials.rows
    ]
    contents = ReportContents(
        trials=replace(trials, rows=rows),
        pipeline="surgcss",
        log_scale_keys=[x_key],
        command=HOSTILE_NAMES[1],
    )
    page = show(contents)
    assert page.text_content("h1") == page.text_content("#command") == HOSTILE_NAMES[1]
    assert set(column(page, "leaderboard", 7)) == set(HOSTILE_NAMES)
    assert {metric, other_metric, x_key, y_key} <= set(page.locator("svg text").all_text_contents())
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)


def test_a_sweep_without_a_finished_trial(sweeps, show):
    with open_as_driver("unfinished", make_definition()) as record:
        assert "No trial is complete yet." in show("unfinished").text_content(".verdict")
        record.begin(FUSION_PARAMS[0])
        record.begin(FUSION_PARAMS[1])
        record.end(0, Outcome(error="OSError: postgresql://me:hunter2@db/x is down"))
    page = show("unfinished")
    assert "1 failed, 1 interrupted" in page.text_content("header")
    assert "postgresql://***@db/x is down" in page.text_content("#failures")
    assert "hunter2" not in page.content()
    assert page.locator("section").count() == 2


def test_a_single_trial_without_frames(sweeps, show):
    run_trials("single", FUSION_PARAMS[:1])
    page = show("single", frames=False)
    assert "No other trial is complete yet." in page.text_content(".verdict")
    assert column(page, "leaderboard", 2) == [f"{open_sweep('single').best().value:.2f}"]
    assert page.locator("img, svg, .warning").count() == 0
    assert "surg run" in page.text_content("#command")
