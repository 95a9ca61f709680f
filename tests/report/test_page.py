"""The page, in a real browser."""

import shlex
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

import surg
from surg.execution.task import Outcome
from surg.report.contents import Contents
from surg.report.page import as_html
from surg.search.record import drive_sweep, open_sweep
from tests.report.sweeps import FUSIONS, HOSTILE, definition_of, invented, run_trials

OFF_THE_NETWORK = [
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
        yield playwright.chromium.launch(executable_path=program, args=OFF_THE_NETWORK, timeout=0)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a sweep's report, or contents. No page may ask for anything, or raise any alarm."""
    page, alarms, path = browser.new_page(), [], tmp_path / "report.html"
    page.set_default_timeout(0)  # a busy machine is no fault
    own = ("data:", path.as_uri())
    page.on("request", lambda request: request.url.startswith(own) or alarms.append(request.url))
    page.on("dialog", lambda dialog: (alarms.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: alarms.append(message.text))  # the policy's refusals too
    page.on("pageerror", lambda error: alarms.append(error))

    def opened(source, **options):
        if isinstance(source, Contents):
            path.write_bytes(as_html(source))
        else:
            surg.write_report(source, path, **options)
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert not alarms


def column(page, table, place):
    return page.locator(f"#{table} tbody td:nth-child({place})").all_text_contents()


def test_a_real_sweeps_page_has_every_part(sweeps, show):
    page, summary = show("main"), surg.status("main")
    best, published = summary["best"], summary["trials"][0]
    verdict = page.locator(".verdict h2, .verdict h2 + p").all_text_contents()
    assert " ".join(verdict) == summary["verdict"]["text"]

    values = sorted((trial["value"] for trial in summary["trials"]), reverse=True)
    assert column(page, "leaderboard", 2) == [f"{value:.2f}" for value in values]
    assert page.locator("#leaderboard tr.winner td").first.get_attribute("data-key") == str(
        best["number"]
    )
    for expected in (sorted, lambda found: sorted(found, reverse=True)):
        page.get_by_role("button", name="trial").click()
        numbers = page.eval_on_selector_all("td[data-key]", "all => all.map(td => +td.dataset.key)")
        assert numbers == expected(range(len(FUSIONS)))

    assert "best so far" in page.text_content("#progress svg")
    assert set(column(page, "importance", 1)) == {"fuse.top_k", "fuse.lambda"}
    assert page.locator(".surface h3").all_text_contents() == ["top-k × λ"]
    assert column(page, "classes", 1) == ["background", *HOSTILE]
    compared = summary["trials"][summary["verdict"]["trial"]]
    for place, trial in ((3, published), (4, compared)):
        scores = [trial["metrics"][f"val/iou/{name}"] for name in ["background", *HOSTILE]]
        assert column(page, "classes", place) == [f"{score:.2f}" for score in scores]

    assert "holds frames of the dataset" in page.text_content("header")
    assert page.eval_on_selector_all("img", "all => all.map(img => img.naturalWidth)") == [192] * 8
    captions = page.locator("#frames figcaption").all_text_contents()
    scores = [float(caption.rpartition(" ")[2]) for caption in captions]
    assert scores[:4] + scores[:3:-1] == sorted(scores, reverse=True) and scores[0] > scores[4]
    assert all(caption.startswith("val") for caption in captions)

    shared, own = page.locator(".stage").all_text_contents()
    assert "data → memory → base" in shared and "12 trials" in shared and "fuse → evaluate" in own
    assert shlex.split(page.text_content("#command"))[:3] == ["surg", "run", "surgcss"]
    for width in (1280, 380):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_names_stay_text_in_tables_and_charts(show):
    metric, other, across, up = (
        f"val/iou/{HOSTILE[2]}",
        HOSTILE[1],
        HOSTILE[0],
        f"$x^2$ {HOSTILE[5]}",
    )
    trials = invented(
        [
            ({across: n % 4 + 1, up: n // 4 + 1, "choice": HOSTILE[n % 6]}, n * 1.0)
            for n in range(12)
        ],
        metric,
        sweep=HOSTILE[1],
        dataset=HOSTILE[0],
        objectives={metric: 1, other: -1},
        front=[0, 11],
    )
    rows = [
        replace(row, metrics=row.metrics | {other: row.number}, stages={across: "key"}, error=other)
        for row in trials.rows
    ]
    contents = Contents(
        trials=replace(trials, rows=rows),
        pipeline="surgcss",
        logarithmic=[across],
        command=HOSTILE[1],
    )
    page = show(contents)
    assert page.text_content("h1") == page.text_content("#command") == HOSTILE[1]
    assert set(column(page, "leaderboard", 7)) == set(HOSTILE)
    assert {metric, other, across, up} <= set(page.locator("svg text").all_text_contents())
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)


def test_a_sweep_without_a_finished_trial(sweeps, show):
    with drive_sweep("barren", definition_of()) as record:
        assert "No trial is complete yet." in show("barren").text_content(".verdict")
        record.begin(FUSIONS[0]), record.begin(FUSIONS[1])
        record.end(0, Outcome(error="OSError: postgresql://me:hunter2@db/x is down"))
    page = show("barren")
    assert "1 failed, 1 interrupted" in page.text_content("header")
    assert "postgresql://***@db/x is down" in page.text_content("#failures")
    assert "hunter2" not in page.content()
    assert page.locator("section").count() == 2


def test_a_single_trial_without_frames(sweeps, show):
    run_trials("single", FUSIONS[:1])
    page = show("single", frames=False)
    assert "No other trial is complete yet." in page.text_content(".verdict")
    assert column(page, "leaderboard", 2) == [f"{open_sweep('single').best().value:.2f}"]
    assert page.locator("img, svg, .warning").count() == 0
    assert "surg run" in page.text_content("#command")
