"""The pages in a real browser: at a phone's width, at a laptop's, and in print."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from learners import BASELINE, ONE, TWO, learner
from support import DATA, cli

import jbench as jb
from jbench.errors import Serious
from jbench.reporting.rendering.pages import report_page, screen_page

VIEWS = {"phone": (375, "screen"), "laptop": (1280, "screen"), "paper": (718, "print")}  # A4 less its margins.
LONG = "a_long_name_of_an_optimizer_{}_with_the_very_same_long_ending"
# Runs in the page, and lists what sticks out, what is cut off, and which labels collide.
FAULTS = """(printed) => {
  const faults = [], box = each => each.getBoundingClientRect(), all = (query, root = document) =>
    [...root.querySelectorAll(query)].filter(each => each.checkVisibility());
  const hit = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 2 && b.top < a.bottom - 2;
  const within = (a, b) => a.left > b.left - 2 && a.right < b.right + 2 && a.top > b.top - 3 && a.bottom < b.bottom + 3;
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page is too wide");
  for (const each of all("div, pre, th, td, .map a"))
    if (each.scrollWidth > each.clientWidth + 1 && (printed || each.tabIndex < 0 || !each.ariaLabel))
      faults.push("cut off: " + each.textContent.slice(0, 60));
  for (const svg of all("svg")) {
    const labels = all("text", svg), legend = svg.querySelector("[id^=legend]"), plot = svg.querySelector("#patch_2");
    if (legend && hit(box(legend), box(plot))) faults.push("a legend covers the data");
    labels.forEach((a, i) => {
      if (!within(box(a), box(svg))) faults.push("outside its figure: " + a.textContent);
      const others = labels.slice(i + 1).filter(b => b.parentNode === svg || b.parentNode !== a.parentNode);
      for (const b of others) if (hit(box(a), box(b))) faults.push(`overlap: ${a.textContent}, ${b.textContent}`);
    });
  }
  return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def opened(browser):
    """Opens a page's text, and fails the test if the page logged an error or asked for anything."""
    tab, noise = browser.new_page(offline=True), []
    tab.on("console", lambda message: noise.append(message.text))  # The page's own policy reports a request here.
    tab.on("request", lambda request: request.is_navigation_request() or noise.append(request.url))

    def open_page(text):
        Path("page.html").write_text(text, encoding="utf-8")
        tab.goto(Path("page.html").absolute().as_uri())
        return tab

    yield open_page
    tab.close()
    assert noise == []


def faults(tab):
    found = {}
    for name, (width, media) in reversed(VIEWS.items()):
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(media=media)
        found[name] = tab.evaluate(FAULTS, media == "print")
    return {name: each for name, each in found.items() if each}


def test_the_inspection_finds_what_it_looks_for(opened):
    wide = f"<div style='overflow: auto' tabindex=0 aria-label=wide>{'W' * 200}</div>"
    labels = "<svg><text y=20>one</text><text y=22>two</text><text x=290 y=60>three</text></svg>"
    found = faults(opened(f"<!DOCTYPE html>{wide}{labels}"))
    assert found["phone"] == ["overlap: one, two", "outside its figure: three"]
    assert found["paper"][0].startswith("cut off")


def test_a_single_run(opened):
    tab = opened(report_page(jb.Report.load(DATA / "rotational2.json")))
    assert faults(tab) == {} and tab.locator("svg").count() > 3


@pytest.mark.slow
def test_a_cell_of_a_grid_opens_its_row_by_keyboard(opened):
    ideas = [jb.Idea(ONE, learner(LONG.format(name), saving=1.3), baseline=BASELINE) for name in "xy"]
    doubtful = jb.ScriptTrack(TWO.name, warnings=[Serious("The labels leak.")])
    grid = jb.benchmark(ideas, track=[ONE, doubtful], over={"budget": [1, 4]}, speedup=True, cache=False)
    tab = opened(report_page(grid))
    legend = tab.locator("#budget [id^=legend] text").all_text_contents()
    assert len(set(legend)) == 3 and tab.locator(".row:visible").count() == 0
    tab.locator(".map a[href='#row-7']").press("Enter")
    row = tab.locator("#row-7")
    row.wait_for()
    text = row.inner_text()
    assert f"{LONG.format('y')} on b at budget=4" in text and "The labels leak." in text
    assert f"{grid.results[7]['comparison']['idea_mean']:.4g}" in text
    assert all(words in text for words in ("Each seed's difference", "at each lr", "median validation", "speed-up"))
    assert faults(tab) == {}


@pytest.mark.slow
def test_a_large_comparison_is_one_picture(opened):
    rng = np.random.default_rng(0)
    lines = [
        f"{LONG.format(arm) if arm else 'base'},table-{table},{seed},{1 + 0.02 * (arm % 3 - 1) * bool(arm) + noise}"
        for arm in range(16)
        for table in range(17)
        for seed, noise in enumerate(rng.normal(0, 0.002, 8))
    ]
    Path("runs.csv").write_text("\n".join(["arm,table,seed,test loss", *lines]))
    cli("compare", "runs.csv", "--baseline", "base", "--by", "table", "--score", "test loss", "--out", "run")
    tab = opened(Path("run/report.html").read_text(encoding="utf-8"))
    headline = tab.inner_text("h1")
    assert headline.startswith("Of 15 ideas, 5 beat base on these 17 tracks, and 5 are worse.") and len(headline) < 200
    assert tab.locator(".map").count() == 1 and tab.locator(".map a").count() == 15 * 17
    names = tab.locator(".map tbody th").all_inner_texts()
    assert len(set(names)) == 15 and tab.locator(".map tbody tr").first.locator("td.helps").count() == 18
    assert "test test" not in tab.text_content("body")
    assert faults(tab) == {}


def test_a_screen_names_its_baseline_and_its_score(opened):
    stored = json.loads((DATA / "screen1.json").read_text())
    terms = {"metric": "error", "baseline": "Adam, with lr tuned", "warnings": ["It is a toy."]}
    rows = [row | terms | {"track": track} for row in stored["results"] for track in "ab"]
    tab = opened(screen_page(stored | {"results": rows}))
    text = tab.inner_text("body")
    assert "On b the test error is compared, and lower is better. The baseline is Adam, with lr tuned." in text
    assert "It is a toy." in text and faults(tab) == {}


def test_a_history_has_each_subject_beside_its_verdict(opened):
    shutil.copy(DATA / "version3/history.json", ".")
    cli("report", ".")
    tab = opened(Path("history.html").read_text(encoding="utf-8"))
    assert "Rename <b>things</b>" in tab.locator("tbody th").first.inner_text() and faults(tab) == {}
