"""Verdicts on several ideas and conditions, trends and speed-ups, on made-up scores."""

import json
from dataclasses import asdict, replace
from itertools import product

import numpy as np
import pytest
from scipy import stats

import jbench as jb
from jbench.stats.overall import Cell, judge_grid
from jbench.stats.speedup import next_multiple, speedup
from jbench.stats.unpaired import compare_unpaired


def cell(rng, gain=0.0, track="t", at=None, noise=0.01, level=1.0, lower=True, n=8, **more):
    baseline, idea = level * rng.normal(1, noise, (2, n))
    return Cell(track, at or {}, baseline, idea * (1 - gain if lower else 1 + gain), lower, **more)


def judged(*cells):
    found = judge_grid({"mine": cells})
    json.dumps(asdict(found), allow_nan=False)
    return found.overall[0]


def assert_agrees(row, single):
    assert (row.p_value, row.practical_verdict) == (single.p_value, single.practical_verdict)
    for name in ("delta_pct", "ci_low_pct", "ci_high_pct"):
        assert getattr(row, name) == pytest.approx(getattr(single, name), abs=1e-9)


@pytest.mark.parametrize("n", [6, 9, pytest.param(40, marks=pytest.mark.slow)])
def test_one_cell_agrees_with_compare(n):
    rng = np.random.default_rng(n)
    for lower, gain, kind in product((True, False), (0, 0.03), ("plain", "negative", "tied", "round zero", "wild")):
        made = cell(rng, gain, noise=0.02, lower=lower, n=n)
        scores = np.stack([made.baseline, made.idea])
        baseline, idea = {
            "plain": scores,
            "negative": -scores,
            "tied": scores.round(2).astype(np.float32),
            "round zero": scores - 1,
            "wild": scores + 1e30 * np.eye(2, n, k=-1),
        }[kind]
        row, single = judged(Cell("t", {}, baseline, idea, lower)), jb.compare(baseline, idea, lower)
        if kind == "wild":
            assert row.p_value == single.p_value
        else:
            assert_agrees(row, single)


def test_one_unpaired_cell_agrees_with_compare_unpaired():
    made = cell(np.random.default_rng(0), 0.02, paired=False)
    made = replace(made, idea=made.idea[:5])
    assert_agrees(judged(made), compare_unpaired(made.baseline, made.idea))


def test_the_correction_is_westfall_and_youngs():
    rng = np.random.default_rng(1)
    baseline = rng.normal(10, 1, 8)
    ideas = rng.normal(10, 1, (4, 8)) - [[2], [0], [1.5], [-1]]
    signs = np.array(list(product((1, -1), repeat=8)))
    t = np.abs(stats.ttest_1samp(signs[:, None] * (ideas - baseline), 0, axis=2).statistic)
    expected, so_far = {}, 0
    for i in np.argsort(-t[0]):
        so_far = expected[i] = max(so_far, np.mean(t[:, t[0] <= t[0, i]].max(1) >= t[0, i] - 1e-9))
    found = judge_grid({str(i): [Cell("t", {}, baseline, idea, True)] for i, idea in enumerate(ideas)})
    assert [row.p_value for row in found.overall] == [expected[i] for i in range(4)]


def test_seven_ideas_on_eight_seeds_can_reach_a_verdict():
    rng = np.random.default_rng(2)
    found = judge_grid({str(i): [cell(rng, 0.1 + 0.1 * i)] for i in range(7)})
    assert {row.practical_verdict for row in found.overall} == {"helps"} and found.best == "6"


def test_no_idea_is_best_in_a_tie_or_behind_the_baseline():
    rng = np.random.default_rng(3)
    assert judge_grid({"a": [cell(rng, 0.1)], "b": [cell(rng, 0.1)], "c": [cell(rng)]}).best is None
    assert judge_grid({"a": [cell(rng, -0.1)], "b": [cell(rng, -0.3)]}).best is None


def test_the_test_is_exact_whatever_the_tracks_scales():
    """Of all the ways to swap the arms within seeds, no more than alpha give a verdict."""
    rng = np.random.default_rng(4)
    cells = [cell(rng, 0.1, str(i), noise=10.0**-i, level=100.0**i, lower=i == 1, n=6) for i in range(3)]
    p_values = []
    for swap in product((False, True), repeat=6):
        arms = [(np.where(swap, c.idea, c.baseline), np.where(swap, c.baseline, c.idea)) for c in cells]
        p_values.append(
            judged(*(replace(c, baseline=a, idea=b) for c, (a, b) in zip(cells, arms, strict=True))).p_value
        )
    assert sorted(p_values) == list(np.repeat(np.arange(1, 33) / 32, 2))


def test_a_gain_is_pooled_over_directions_and_scales_and_a_wild_track_does_not_hide_it():
    rng = np.random.default_rng(5)
    cells = [cell(rng, 0.02, str(i), level=10.0**i, lower=i % 2 == 0) for i in range(7)]
    row = judged(*cells, cell(rng, 0.02, "wild", noise=0.3))
    assert row.practical_verdict == "helps" and row.ci_low_pct < -2 < row.ci_high_pct < -1
    assert sum(row.weights.values()) == pytest.approx(1) and row.weights["wild"] < 0.03


def test_a_verdict_that_hangs_on_the_weights_draws_a_warning():
    rng = np.random.default_rng(6)
    cells = [cell(rng, 0.01, str(i), noise=0.001) for i in range(4)] + [cell(rng, -0.3, "noisy", noise=0.1)]
    found = judge_grid({"mine": cells})
    assert found.overall[0].practical_verdict == "helps" and "behind" in found.warnings[0]


def test_a_track_counts_once_however_many_conditions_it_has():
    rng = np.random.default_rng(7)
    row = judged(cell(rng, 0.06, "a"), *(cell(rng, -0.02, "b", {"budget": b}) for b in range(1, 7)))
    assert row.delta_pct == pytest.approx(-2, abs=0.7) and row.across_tracks is None
    assert row.helps_in == ["a"] and all(name.startswith("b at budget=") for name in row.harms_in) and row.harms_in


def test_cells_share_a_flip_by_their_seeds_labels():
    made = cell(np.random.default_rng(8), 0.1, n=4)
    same = judge_grid({"mine": [made, replace(made, track="u")]})
    assert same.overall[0].practical_verdict is None and "No verdict can be reached" in same.warnings[0]
    apart = judged(made, replace(made, track="u", seeds="abcd"))
    assert (apart.practical_verdict, apart.p_value, apart.helps_in) == ("helps", 2 / 2**8, [])


def test_the_claim_across_tracks_is_wilcoxons():
    rng = np.random.default_rng(9)
    cells = [cell(rng, gain, str(i), n=3) for i, gain in enumerate(rng.normal(0.05, 0.05, 10))]
    shares = [(c.idea.mean() - c.baseline.mean()) / (c.idea.mean() + c.baseline.mean()) for c in cells]
    assert judged(*cells).across_tracks.p_value == stats.wilcoxon(shares).pvalue
    assert judged(*cells[:5]).across_tracks is None


def test_one_lucky_draw_copied_to_every_track_is_no_claim_across_tracks():
    made = cell(np.random.default_rng(10))
    assert judged(*(replace(made, track=str(i)) for i in range(8))).across_tracks.practical_verdict == "inconclusive"


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize(
    ("first", "last", "word"),
    [(0.1, -0.1, "reverses"), (0.05, 0.2, "grows"), (0.2, 0.05, "fades"), (0.3, 0.3, "holds"), (0, 0, "undecided")],
)
def test_trends(first, last, word, paired):
    rng = np.random.default_rng(11)
    values = ((1, first), (2, 0.5), (4, last))
    cells = [cell(rng, gain, at={"budget": b, "width": 8}, level=1 / b, n=6, paired=paired) for b, gain in values]
    assert judged(*cells).trend == {"budget": word, "width": "undecided"}


@pytest.mark.parametrize("paired", [True, False])
def test_a_large_gain_that_lasts_is_seldom_said_to_change(paired):
    rng = np.random.default_rng(12)
    grids = [[cell(rng, 0.3, at={"budget": b}, n=6, paired=paired) for b in (1, 2)] for _ in range(20)]
    assert sum(judged(*cells).trend["budget"] == "holds" for cells in grids) >= 17


def test_paired_and_unpaired_cells_of_any_sizes_pool():
    rng = np.random.default_rng(13)
    cells = [cell(rng, 0.03, "a"), cell(rng, 0.03, "b", n=5, paired=False), cell(rng, 0.03, "c", n=4, paired=False)]
    row = judged(*cells)
    assert row.practical_verdict == "helps" and row.ci_low_pct < -3 < row.ci_high_pct < 0


def test_identical_arms_and_bad_cells():
    same = Cell("t", {}, np.zeros(8), np.zeros(8), True)
    assert judged(*(replace(same, track=str(i)) for i in range(6))).p_value == 1
    for cells in ([], [same, same], [replace(same, seeds=[1] * 8)], [replace(same, idea=np.zeros(7))]):
        with pytest.raises(jb.JbenchError):
            judged(*cells)


def race(curve, score, sign=1, **more):
    """The speed-up of an idea with this score, and the budgets that were asked for. Every mean is the true one."""
    rng = np.random.default_rng(0)
    luck = rng.normal(0, 0.1, 8)

    def scores(mean):
        noise = rng.normal(0, 1e-3, 8)
        return sign * (mean + luck + noise - noise.mean())

    idea, baseline = scores(score), {}
    while multiple := next_multiple(idea, baseline, sign == 1):
        assert multiple not in baseline
        baseline[multiple] = scores(curve(multiple))
    found = speedup(idea, baseline, sign == 1, **more)
    json.dumps(asdict(found), allow_nan=False)
    return found, sorted(baseline)


CURVES = {
    "power law": lambda b: 1 + b**-0.5,
    "exponential": lambda b: 1 + np.exp(-b),
    "S-shaped": lambda b: 1 + 1 / (1 + (b / 1.2) ** 3),
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("truth", [0.6, 1.0, 1.35, 2.5])
@pytest.mark.parametrize("name", CURVES)
def test_a_speedup_is_found(name, truth, sign):
    found, budgets = race(CURVES[name], CURVES[name](truth), sign=sign)
    assert found.steps == pytest.approx(truth, rel=0.03) and len(budgets) <= 4
    assert 0.9 * truth < found.ci_low <= truth <= found.ci_high < 1.1 * truth


def test_outside_the_budgets_a_speedup_is_a_bound():
    curve = CURVES["power law"]
    (fast, doubled), (slow, halved) = race(curve, curve(9)), race(curve, curve(0.1))
    assert (fast.steps, fast.ci_low, fast.ci_high, doubled) == (None, 4, None, [1, 2, 4])
    assert (slow.steps, slow.ci_low, slow.ci_high, halved) == (None, None, 0.25, [0.25, 0.5, 1])


def test_two_budgets_do_not_show_the_curve_between_them():
    luck = np.linspace(0, 1, 8)
    found = speedup(luck + 0.5, {1.0: luck + 1, 2.0: luck}, True)
    assert (found.ci_low, found.ci_high) == pytest.approx((1, 2), abs=0.02)


def test_seconds_include_the_cost_of_a_step_and_of_starting():
    curve = CURVES["power law"]
    found, _ = race(curve, curve(1.35), idea_seconds=22.0, baseline_seconds={b: 1 + 10 * b for b in (1, 1.5, 2)})
    assert (
        found.seconds == pytest.approx(14.5 / 22, rel=0.01) and found.seconds_low < found.seconds < found.seconds_high
    )


def test_a_baseline_that_overfits_gives_no_figure():
    ahead, budgets = race(lambda b: 2 + np.log(b) ** 2, 1.5)
    assert (ahead.steps, ahead.ci_low, ahead.ci_high, budgets) == (None, 1, None, [1, 2]) and "worse" in ahead.note
    late, _ = race(lambda b: 2 + b, 3.2)
    assert (late.steps, late.ci_low, late.ci_high) == (None, None, None) and "less training" in late.note


def test_a_speedup_claims_no_more_than_the_verdict():
    rng = np.random.default_rng(14)
    for _ in range(40):
        baseline = {b: rng.normal(b**-0.5, 0.05, 6) for b in (0.5, 1.0, 2.0)}
        idea = rng.normal(0.93, 0.05, 6)
        found = speedup(idea, baseline, True)
        assert (found.ci_low or 0) <= 1 or jb.compare(baseline[1.0], idea).practical_verdict == "helps"


def test_many_small_gains_and_one_large_loss_are_no_claim_across_tracks():
    rng = np.random.default_rng(0)
    gains = [0.01] * 15 + [-0.6]
    row = judged(*(cell(rng, gain, f"t{i}", noise=0.002) for i, gain in enumerate(gains)))
    assert (row.practical_verdict, row.across_tracks.practical_verdict) == ("harms", "inconclusive")
