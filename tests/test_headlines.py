"""What a grid's words say, on scores whose answer is known."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from support import DATA

import jbench as jb
from jbench.reporting import wording
from jbench.reporting.rendering import grid_figures, maps
from jbench.reporting.rendering.names import distinct
from jbench.reporting.verification import verify


def scripted(name, factors):
    def run(seed, budget):
        noise = np.random.default_rng([seed, int(budget), len(name)]).normal(0, 0.002)
        return {"validation": 1 + noise, "test": factors[int(budget) - 1] + noise}

    run.__name__ = name
    return jb.script(run)


def along_budgets(factors, lower_is_better=True):
    track = jb.ScriptTrack("t", lower_is_better=lower_is_better)
    idea = jb.Idea(track, scripted("new", factors), baseline=scripted("base", [1.001, 1, 0.999]))
    return jb.benchmark(idea, over={"budget": [1, 2, 3]}, cache=False)


@pytest.mark.parametrize(
    ("factors", "lower_is_better", "words"),
    [
        ([2.6, 2.3, 1.1], True, "harm shrinks"),
        ([1.1, 1.2, 1.3], True, "harm grows"),
        ([1.1, 1.2, 1.3], False, "gain grows"),
        ([0.7, 0.8, 0.9], True, "gain fades"),
        ([0.9, 0.9, 0.899], True, "gain holds"),
        ([0.9, 1.1, 0.899], True, "gain turns into a harm and back"),
        ([1.1, 0.9, 0.8], True, "harm turns into a gain"),
    ],
)
def test_the_trend_says_what_happens_to_the_gain_or_the_harm(factors, lower_is_better, words):
    report = along_budgets(factors, lower_is_better)
    assert report.verdict.endswith(f"The {words} with budget.") and not verify(report).failures


def test_a_gain_that_is_gone_in_the_middle_does_not_hold():
    report = along_budgets([0.9, 1.001, 0.899])
    assert report.overall[0]["trend"] == {"budget": "holds"} and not report.overall[0]["harms_in"]
    assert report.results[1]["comparison"]["delta_mean"] > 0 and "holds" not in repr(report)


def test_figures_have_the_sign_of_the_tables():
    report = along_budgets([0.7, 0.8, 0.9])
    changes = [row["comparison"]["delta_pct"] for row in report.results]
    plots = {plot.name: plot for plot in grid_figures.of_grid(report.findings)}
    forest, along = Figure().subplots(2)
    plots["forest"].panels[0](forest)
    plots["over-budget"].panels[0](along)
    assert [line.get_xdata()[0] for line in forest.lines if line.get_marker() == "s" and len(line.get_xdata())][
        :3
    ] == changes
    assert list(along.lines[1].get_ydata()) == changes and max(changes) < 0
    assert "left is better" in forest.get_xlabel() and "down is better" in along.get_ylabel()


def test_a_stored_grid_keeps_its_headline_and_a_false_one_fails():
    stored = json.loads((DATA / "version3/trend.json").read_text())
    assert "The effect grows with budget." in repr(jb.Report(stored)) and not verify(jb.Report(stored)).failures
    false = stored | {"verdict": stored["verdict"].replace("is worse than", "beats")}
    assert [each["field"] for each in verify(jb.Report(false)).failures] == ["verdict"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=4), unique=True), st.integers(0, 30), st.integers(0, 30), st.integers(8, 40))
def test_shortened_names_stay_apart(middles, before, after, most):
    names = ["x" * before + middle + "y" * after for middle in middles]
    short = distinct(names, most)
    assert len(set(short.values())) == len(names) and all(len(each) <= most + 5 for each in short.values())


@pytest.mark.parametrize(("ideas", "conditions"), [(1, 2000), (2000, 1), (44, 45), (20, 100), (15, 17)])
def test_a_map_of_any_shape_has_each_tile_once_and_few_columns(ideas, conditions):
    names = [f"i{i}" for i in range(ideas)], [f"c{i}" for i in range(conditions)]
    tiles = {(idea, at): maps.Tile("helps", 1, 1.0, idea + at) for idea in names[0] for at in names[1]}
    blocks = maps._blocks(tiles, *names)
    placed = [tile for block in blocks for _, line in block.lines for tile in line]
    assert sorted(placed) == sorted(tiles.values()) and max(len(block.columns) for block in blocks) <= 18


@pytest.mark.parametrize(
    ("split", "metric", "words"),
    [
        ("test", "loss", "test loss"),
        ("test", "test_loss", "test_loss"),
        ("test", "test", "test score"),
        ("test", "val_bpb", "val_bpb"),
        ("test", "interval score", "test interval score"),
        ("validation", "test loss", "validation loss"),
    ],
)
def test_a_score_names_its_split_once(split, metric, words):
    assert wording.score(split, metric) == words
