import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from made_up import RATE, Formula, arm
from scipy import stats

import jbench as jb
from jbench.execution.evaluator import Results
from jbench.experiment.design import PROTOCOLS, Design, depends_on, tune
from jbench.experiment.pilot import pilot
from jbench.experiment.protocol import shared_lists, shared_ranges
from jbench.experiment.studies import rounds, sweep

PLAIN = arm(lr=RATE)
LISTED = arm(lr=RATE, b=[0.0, 1.0, 2.0, 3.0])
TWO = arm(lr=RATE, decay=jb.log_range(1e-2, 10))
LEAN, STUDIES = Design(8, protocol="lean"), Design(8)
both = pytest.mark.parametrize("design", [LEAN, STUDIES], ids=["lean", "studies"])


def bowl(x, **others):
    return 10 * x**2


def valley(x, decay):
    return 20 * (x + math.log10(decay)) ** 2 + 4 * math.log10(decay) ** 2


def tuned(evaluator, arm, design=LEAN, n=8, opponent=None, so_far=None):
    return tune(evaluator, arm, design, n, opponent or arm, "idea", so_far)


def decades(studied, name="lr", of=0.003):
    return np.log10([pick[name] / of for pick in studied.picks])


def placebo_t(evaluator, arm, design, n, experiments):
    """Student's t of each experiment. A calibrated protocol gives it a mean square of (n - 1) / (n - 3)."""
    found = []
    for seed, exponent in enumerate(np.random.default_rng(0).uniform(-1, 1, experiments)):
        arms = arm, arm.disguised("lr", 10**exponent)
        first, second = (tuned(evaluator, each, replace(design, seed=seed), n).results.test for each in arms)
        differences = second - first
        found.append(differences.mean() / differences.std(ddof=1) * math.sqrt(n))
        evaluator.batches.clear()
    return np.array(found)


def test_placebos_on_a_shallow_bowl_are_rarely_significant():
    """A true rate of 5% fails this once in 400 sets of seeds, and one of 15% passes it once in 60."""
    t = placebo_t(Formula(lambda x: 2 * x**2, noise=1), PLAIN, LEAN, 16, 200)
    assert np.sum(np.abs(t) > stats.t.ppf(0.975, 15)) <= 19


@both
def test_a_list_in_both_arms_is_no_effect_unless_the_pilot_picks_for_all_seeds(design):
    evaluator, two = Formula(lambda x, b: 10 * x**2 + 0.6 * b, noise=1), LISTED.over(b=[0.0, 1.0])
    assert np.mean(placebo_t(evaluator, two, design, 32, 40) ** 2) < 1.7
    assert np.mean(placebo_t(evaluator, two, replace(design, seeds_pick_choices=False), 32, 40) ** 2) > 1.7


@pytest.mark.parametrize("curvature", [1, 3, 10, 1000])
def test_lean_needs_under_40_runs_for_8_seeds(curvature):
    for seed, factor in enumerate(np.geomspace(0.1, 10, 12)):
        evaluator = Formula(lambda x: curvature * x**2, noise=1)
        studied = tuned(evaluator, PLAIN.disguised("lr", factor), replace(LEAN, seed=seed))
        assert evaluator.trained == len(studied.tuning.tried) + len(studied.tried) < 40
        assert len({repr(run) for run in evaluator.runs}) == evaluator.trained


@both
@pytest.mark.parametrize("space", [PLAIN, LISTED, TWO], ids=["rate", "list", "two ranges"])
def test_more_seeds_change_no_score_and_repeat_no_run(design, space):
    at_once, in_steps = (Formula(lambda x, **others: 2 * x**2, noise=1) for _ in range(2))
    whole, studied = tuned(at_once, space, design, 19), None
    for n in (6, 7, 8, 8, 12, 19):
        studied = tuned(in_steps, space, design, n, so_far=studied)
        assert studied.picks == whole.picks[:n]
        np.testing.assert_array_equal(studied.results.test, whole.results.test[:n])
    assert Counter(map(repr, in_steps.runs)) == Counter(map(repr, at_once.runs))
    assert (len(studied.tried), len(studied.tuning.tried)) == (len(whole.tried), len(whole.tuning.tried))


@both
def test_test_scores_and_the_direction_choose_nothing(design):
    class Scrambled(Formula):
        def evaluate(self, arm, runs):
            validation = super().evaluate(arm, runs).validation
            return Results.without_curves(validation, np.sin(1e4 * validation))

    evaluators = Formula(bowl, noise=1), Scrambled(bowl, noise=1, lower_is_better=False)
    first, second = (tuned(each, LISTED, design) for each in evaluators)
    assert first.picks == second.picks


@both
@pytest.mark.parametrize("factor", [1e-4, 0.03, 1.0, 30.0, 1e4])
def test_an_optimum_is_found_inside_and_outside_the_range(design, factor):
    studied = tuned(Formula(bowl), PLAIN.disguised("lr", factor), design)
    assert np.abs(decades(studied, of=0.003 / factor)).max() <= 0.125 and not studied.tuning.warnings


@both
def test_an_optimum_out_of_reach_is_a_warning_and_a_closed_range_is_kept(design):
    evaluator = Formula(bowl)
    studied = tuned(evaluator, arm(lr=jb.log_range(2e-6, 3e-4, widen=False)), design)
    assert all(2e-6 <= setting["lr"] <= 3e-4 for setting, _ in evaluator.runs)
    np.testing.assert_allclose(decades(studied), -1)
    assert "not bracketed" in studied.tuning.warnings[0]
    assert "not bracketed" in tuned(Formula(lambda x: x), PLAIN, design).tuning.warnings[0]


@both
def test_a_range_that_does_nothing_is_a_warning(design):
    assert "every lr gave the same scores" in tuned(Formula(lambda x: 0), PLAIN, design).tuning.warnings[0]
    assert "every decay gave the same" in tuned(Formula(bowl), TWO, design, opponent=PLAIN).tuning.warnings[0]


@both
def test_diverged_runs_are_counted_and_never_picked(design):
    evaluator = Formula(lambda x: -x if x < 0 else math.nan)
    studied = tuned(evaluator, PLAIN, design)
    assert np.isfinite(studied.results.test).all() and (decades(studied) > -0.5).all()
    assert studied.diverged_runs == sum(setting["lr"] >= 0.003 for setting in studied.tried) > 0
    hopeless = tuned(Formula(lambda x, **others: math.nan), LISTED, design)
    assert np.isnan(hopeless.results.test).all() and "every pilot run diverged" in hopeless.tuning.warnings[0]


def test_lean_finds_the_optimum_when_the_whole_range_or_its_pilot_seed_diverges():
    class Unlucky(Formula):
        def score(self, arm, setting, seed):
            return math.nan if seed in LEAN.pilot_seeds else super().score(arm, setting, seed)

    for evaluator in (Unlucky(bowl), Formula(lambda x: bowl(x) if x < 1 else math.nan)):
        studied = tuned(evaluator, PLAIN.disguised("lr", 1e3))
        assert np.abs(decades(studied, of=3e-6)).max() <= 0.125 and not studied.tuning.warnings


@both
def test_an_arm_with_nothing_to_tune_runs_once_a_seed(design):
    evaluator, fixed = Formula(bowl), arm(lr=[0.01])
    assert tuned(evaluator, fixed, design).picks == [{"lr": 0.01}] * 8
    assert evaluator.trained == design.tuner.cost(design.search(fixed, 8, fixed, "idea")) == 8


@both
def test_a_list_of_one_arm_is_fixed_by_the_pilot_with_a_rate_of_its_own(design):
    studied = tuned(Formula(lambda x, b: 10 * (x - b / 2) ** 2 - b), LISTED, design, opponent=PLAIN)
    assert {setting["b"] for setting in studied.tried} == {3.0} and np.abs(decades(studied) - 1.5).max() <= 0.125
    assert studied.typical["b"] == 3.0


@both
def test_seeds_pick_among_shared_choices_until_one_is_clearly_behind(design):
    studied = tuned(Formula(lambda x, b: 10 * x**2 + 50 * (b > 1.5), noise=1), LISTED, design, 16)
    assert {pick["b"] for pick in studied.picks} == {0.0, 1.0} == {setting["b"] for setting in studied.tried[-20:]}
    without_range = tuned(Formula(lambda x, b: 0, noise=1), arm(b=[0.0, 1.0]), design, 16)
    assert {pick["b"] for pick in without_range.picks} == {0.0, 1.0}


def test_lean_follows_a_valley_across_two_ranges():
    for opponent, within in ((TWO, 0.5), (PLAIN, 0.3)):
        studied = tuned(Formula(valley), TWO.disguised("decay", 40), opponent=opponent)
        across = decades(studied, "decay", of=1 / 40)
        assert np.abs(across).max() < within and np.abs(decades(studied) + across).max() <= 0.125 + 1e-9


def test_the_runs_of_lean_grow_with_the_number_of_ranges():
    counts = []
    for extra in range(6):
        space = arm(lr=RATE, **{f"r{i}": jb.log_range(1e-2, 10) for i in range(extra)})
        evaluator = Formula(lambda x, **others: 10 * x**2 + sum(math.log10(value) ** 2 for value in others.values()))
        tuned(evaluator, space)
        assert evaluator.trained == pytest.approx(LEAN.tuner.cost(LEAN.search(space, 8, space, "idea")), rel=0.2)
        counts.append(evaluator.trained)
    assert np.diff(counts).max() < 100


def test_lean_trains_its_waves_in_batches():
    evaluator = Formula(bowl)
    tuned(evaluator, PLAIN, n=32)
    assert list(map(len, evaluator.batches)) == [7, 2, 6, 6, 12, 24, 48]
    assert {seed for _, seed in evaluator.runs[:9]} == set(LEAN.pilot_seeds)


def test_the_opponent_matters_only_by_the_axes_that_it_shares():
    other = arm(decay=RATE, learning_rate=RATE, b=[1.0, 5.0], c=[1.0, 2.0])
    assert shared_ranges(other, PLAIN) == ["learning_rate"] and shared_ranges(TWO, other) == ["lr", "decay"]
    assert shared_lists(other, LISTED) == ["b"] and shared_lists(LISTED, LISTED.over(b=[1.0])) == []
    assert depends_on(PLAIN, other) == depends_on(PLAIN, PLAIN)
    assert depends_on(LISTED, other) != depends_on(LISTED, PLAIN)


def test_a_sweep_is_a_quarter_decade_apart_and_uniformly_shifted():
    sweeps = np.log10([[trial["lr"] for trial in sweep(PLAIN, ["lr"], {"lr": 1.0}, seed)] for seed in range(500)])
    np.testing.assert_allclose(np.diff(sweeps), 0.25)
    assert stats.kstest(sweeps[:, 2], "uniform", (-0.125, 0.25)).pvalue > 0.01
    picks = decades(tuned(Formula(bowl), PLAIN, n=500))
    assert stats.kstest(picks, "uniform", (-0.125, 0.25)).pvalue > 0.01


def test_studies_scatters_over_several_shared_ranges_and_then_sweeps_each():
    laid = [each({"lr": 1, "decay": 1}, 0) for each in rounds(TWO, ["lr", "decay"])]
    scattered, *sweeps = (np.log10([[trial["lr"], trial["decay"]] for trial in trials]) for trials in laid)
    assert np.histogram2d(*scattered.T, 2, [(-1.75, 1.75)] * 2)[0].min() >= 4
    np.testing.assert_allclose(np.ptp(sweeps, axis=1), [[1, 0], [0, 2], [1, 0]])
    assert sweeps[0][0, 0] != sweeps[2][0, 0]


@pytest.mark.parametrize("side", [1, -1])
def test_pilots_agree_on_where_a_plateau_ends(side):
    """The score is flat, but for noise, until the decay reaches 1."""
    evaluator = Formula(lambda x, decay: x**2 + max(side * math.log10(decay), 0) ** 2, noise=1e-3)
    factors = np.geomspace(0.01, 100, 12)
    pilots = [pilot(evaluator, TWO.disguised("decay", factor), range(4), ["lr", "decay"]) for factor in factors]
    assert np.ptp(np.log10([each.centre["decay"] for each in pilots] * factors)) > 1
    assert np.abs(np.log10([each.starts[0]["decay"] for each in pilots] * factors)).max() < 0.5


@pytest.mark.parametrize(("protocol", "in_pilot"), [("studies", 4), ("lean", 1), ("classic", 0)])
def test_seed_sets_are_disjoint(protocol, in_pilot):
    designs = [Design(protocol=protocol, **options) for options in ({}, {"seed": 1}, {"preliminary": True})]
    sets = [set(seeds) for design in designs for seeds in (design.evaluation_seeds(100_000), design.pilot_seeds)]
    assert len(set().union(*sets)) == sum(map(len, sets)) == 3 * (100_000 + in_pilot)


def test_only_the_method_of_lean_says_that_the_test_is_not_exact():
    assert ["not exact" in PROTOCOLS[name].method for name in ("lean", "studies", "classic")] == [True, False, False]
