"""The report with markup in every text that a user supplies."""

import shutil

import pytest
from markdown_it import MarkdownIt

from judge_core.schema.calibration import build_verdict
from judge_core.schema.rubric import load_rubrics
from tests.eval.factories import make_report, make_verdicts
from tests.fakes import make_example

MARKUP = """</script><u id="injected">"'<!-- *x* [a](b) {{ 7 }} | \\"""
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def report():
    fields = {"kind": "pass_fail", "criteria": MARKUP}
    rubrics = load_rubrics({MARKUP: fields, "plain": fields})
    rows = [
        make_example(
            dict.fromkeys((MARKUP, "other"), ("pass", "fail")[row % 2]),
            rubric,
            f"{row} {MARKUP}",
            feedback=f"Critique {MARKUP}",
            response=f"{'needle' * (row == 3)} {MARKUP}",
            extra={MARKUP: f"{MARKUP} {row % 2}"},
        )
        for rubric in rubrics.values()
        for row in range(40)
    ]
    lenient = [build_verdict(row.item, [0.8, 0.2]) for row in rows]
    lenient[0] = lenient[0].from_error(rows[0].item, MARKUP)
    curve = [{"step": step, "train_loss": None, "held_out_loss": 1 / step} for step in (1, 2)]
    judges = {MARKUP: lenient, "frontier": make_verdicts(rows, [3, 4], feedback=f"Reason {MARKUP}")}
    return make_report(rows, judges, curve=curve, notes=[MARKUP])


def test_user_text_creates_no_element_in_html_or_markdown(report):
    rendered = MarkdownIt().enable("table").render(report.render_markdown())
    for page in (report.render_html(), rendered):
        assert "&lt;/script&gt;&lt;u id=" in page
        assert not any(tag in page for tag in ("<u ", "<em>", "<!--", 'href="b"'))


def test_page_works_offline_in_a_browser(report, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        pytest.skip("there is no Chromium or Chrome on PATH")
    report.save(tmp_path)
    url, requested_urls, errors = (tmp_path / "report.html").as_uri(), [], []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=executable).new_page(offline=True)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(url)
        assert page.inner_text("h1") == f"Can {MARKUP} be trusted?"

        page.click(".tabs button:has-text('plain')")
        charts = page.locator("figure.card:visible h3").all_inner_texts()
        assert charts == [
            "Reliability",
            "Agreement against coverage",
            "Agreement against frontier calls",
            "Training curve",
        ]

        rows = page.locator("#rows details")
        assert (rows.count(), page.inner_text("#count")) == (25, "42 of 42")
        page.click("#more")
        assert rows.count() == 42
        page.select_option("#judge", "frontier")
        assert rows.count() == 2
        page.fill("#search", "NEEDLE")
        rows.click()
        assert f"Critique {MARKUP}" in rows.inner_text()
        assert f"Reason {MARKUP}" in rows.inner_text()
        assert page.locator("#injected").count() == 0

        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert (requested_urls, errors) == ([url], [])
