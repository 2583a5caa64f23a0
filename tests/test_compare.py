"""`compare`: finished runs from any table or tracker."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import DATA, cli, cli_json, write

import jbench as jb
from jbench.data import column_names

RNG = np.random.default_rng(0)
WIDE = pd.DataFrame(
    {"seed": range(10), "adam": RNG.normal(1, 0.1, 10).round(4), "mine": RNG.normal(0.93, 0.1, 10).round(4)}
)
LONG = WIDE.melt("seed", var_name="method", value_name="loss").sample(frac=1, random_state=0)
ARMS = ("--baseline", "adam", "--idea", "mine")


@pytest.mark.parametrize(
    "content",
    [
        WIDE.to_csv(index=False),
        WIDE.drop(columns="seed").to_csv(index=False),
        "\ufeffResults\n\n" + WIDE.to_csv(index=False, sep=";", decimal=",").upper() + "Mean;1,0;0,9\n",
        LONG.rename(columns={"seed": "fold"}).to_csv(index=False),
        LONG.assign(remarks="fine").to_csv(sep="\t"),
        WIDE.to_csv(index=False) + "Mean (n=10),1.0,0.9\n",
        "| seed | adam | mine |\n|---|--:|--:|\n" + "".join(f"| {s:g} | {a} | {b} |\n" for s, a, b in WIDE.values),
    ],
    ids=["wide", "no seeds", "typed", "long", "long with an index", "a counted mean", "Markdown"],
)
def test_compare_agrees_with_scipy(content):
    result = cli_json("compare", write("scores.csv", content), *ARMS)
    expected = stats.permutation_test([WIDE.mine - WIDE.adam], np.mean, permutation_type="samples").pvalue
    assert result["p_value"] == pytest.approx(expected) and result["per_seed_diffs"] == list(WIDE.mine - WIDE.adam)
    assert cli_json("compare", "scores.csv", *ARMS, "--higher-is-better")["idea_wins"] == 10 - result["idea_wins"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (LONG[(LONG.seed != 3) | (LONG.method == "adam")], "'mine' has no row for the seeds 3"),
        (pd.concat([WIDE, WIDE[4:5]]), "seeds 4 are repeated"),
        (WIDE.assign(mine=WIDE.mine.where(WIDE.seed != 7)), "score at seed 7"),
        (WIDE.rename(columns={"mine": "mien"}), "nearest: mien"),
        (WIDE.assign(mine="90%"), "in percent"),
        (pd.concat([WIDE, WIDE[:1].assign(seed="Mittelwert")]), "not a seed"),
        (pd.concat([WIDE, WIDE[:1].assign(seed="all 10")]), "not a seed"),
        (WIDE.drop(columns="seed").T.add_prefix("s").reset_index(names="arm"), "Transpose"),
        (LONG.assign(minutes=1.5), "--score"),
        (LONG.drop(columns="seed"), "--seed-column"),
    ],
)
def test_compare_names_what_is_wrong(table, message):
    assert message in cli("compare", write("scores.csv", table.to_csv(index=False)), *ARMS, code=2).stderr


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        (pd.concat([WIDE, WIDE.mean().to_frame().T]).drop(columns="seed"), "the mean or sum"),
        (LONG.rename(columns={"loss": "test_acc"}), "--higher-is-better"),
        (WIDE.assign(adam=WIDE.adam / 2, mine=WIDE.mine * 50), "100 times"),
    ],
)
def test_compare_warns_of_a_likely_slip(table, warning):
    for each, warned in ((table, True), (WIDE.drop(columns="seed"), False)):
        warnings = cli_json("compare", write("scores.csv", each.to_csv(index=False)), *ARMS)["warnings"]
        assert (warning in " ".join(warnings)) == warned


def test_series_in_another_order_are_not_paired():
    with pytest.raises(jb.JbenchError, match="indexes differ"):
        jb.compare(WIDE.adam, WIDE.mine.sort_values())
    halves = WIDE.melt("seed").value
    assert jb.compare(halves[:10], halves[10:]) == jb.compare(WIDE.adam, WIDE.mine)


@pytest.mark.slow
def test_compare_can_count_a_missing_score_as_the_worst_and_starts_no_trainer():
    write("scores.csv", WIDE.assign(mine=WIDE.mine.where(WIDE.seed != 7)).to_csv(index=False))
    script = "import sys; from jbench.cli import app; app(standalone_mode=False); assert 'flax' not in sys.modules"
    out = subprocess.check_output(
        [sys.executable, "-c", script, "compare", "scores.csv", *ARMS, "--diverged", "worst", "--json"]
    )
    worst = max(WIDE.adam.max(), WIDE.mine.drop(7).max())
    assert json.loads(out)["per_seed_diffs"][7] == worst - WIDE.adam[7]


def compared(*arguments, code=0):
    return cli_json("compare", *arguments, *ARMS, code=code)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("describe", None),
        ("pivot", None),
        ("wandb2", None),
        ("epochs", "points of curves"),
        ("pm", "column 'loss'"),
        ("twice", "pasted twice"),
    ],
)
def test_a_treacherous_table_gives_the_truth_or_names_the_cause(name, message):
    result = compared(DATA / "scores" / f"{name}.csv", code=2 if message else 0)
    if message:
        assert message in result["error"]
    else:
        assert (result["n_pairs"], result["p_value"], round(result["delta_pct"], 2)) == (8, 2 / 128, -2.15)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (WIDE.rename(columns={"seed": "trainer/global_step"}), "points of curves"),
        (WIDE.rename(columns={"seed": "learning_rate"}), "settings and not seeds"),
        (WIDE.rename(columns={"seed": "trial"}).assign(lr=np.logspace(-4, -1, 10)), "changes with 'trial'"),
        (pd.concat([LONG.assign(lr=0.1), LONG.assign(lr=0.2)]), "differ in lr"),
        (pd.concat([LONG.assign(epoch=1), LONG.assign(epoch=2)]), "differ in epoch"),
        (WIDE.assign(other_seed=WIDE.seed[::-1].to_numpy()), "different seeds"),
        (LONG.assign(loss="diverged", minutes=1.5), "--score"),
        (LONG.assign(seed=range(20)), "--unpaired"),
    ],
)
def test_what_is_no_seed_or_no_score_is_refused(table, message):
    assert message in compared(write("scores.csv", table.to_csv(index=False)), code=2)["error"]


def test_each_arm_may_have_its_own_order_of_seeds():
    mine = WIDE[["seed", "mine"]].sample(frac=1, random_state=1).reset_index(drop=True)
    table = pd.concat([WIDE[["seed", "adam"]].rename(columns={"seed": "adam_seed"}), mine], axis=1)
    result = compared(write("scores.csv", table.rename(columns={"seed": "mine seed"}).to_csv(index=False)))
    assert result["per_seed_diffs"] == list(WIDE.mine - WIDE.adam)


def test_columns_that_were_sorted_apart_draw_a_warning():
    table = WIDE[["adam", "mine"]].apply(np.sort)
    assert "run in order" in compared(write("scores.csv", table.to_csv(index=False)))["warnings"][0]


def test_coarse_scores_may_tie():
    table = pd.DataFrame(np.random.default_rng(0).binomial(4, 0.5, (20, 2)) / 4, columns=["adam", "mine"])
    assert table.duplicated().sum() > 5 and compared(write("scores.csv", table.to_csv(index=False)))["n_pairs"] == 20


@pytest.mark.parametrize(
    ("name", "lower"),
    [
        *((name, False) for name in ("top1", "val/mAP", "Dice", "success_rate", "eval/episode_rewards", "testAcc")),
        *((name, True) for name in ("top1_error", "val_loss", "WER", "neg_log_likelihood", "metrics.rmse")),
        ("outcome", None),
    ],
)
def test_a_scores_name_gives_its_direction(name, lower):
    assert column_names.lower_is_better(name) is lower


@pytest.mark.parametrize(
    ("name", "score", "select_by", "named"),
    [("mlflow", "test_loss", "metrics.val_loss", "params.seed"), ("optuna", "user_attrs_test_loss", "value", "pruned")],
)
def test_each_seed_of_an_export_picks_among_its_finished_runs(name, score, select_by, named):
    result = compared(DATA / "exports" / f"{name}.csv", "--score", score, "--select-by", select_by, "--out", "out")
    assert (result["baseline_mean"], result["idea_mean"]) == pytest.approx((0.5127, 0.5012875))
    assert result["p_value"] == 30 / 256 and named in " ".join(result["notes"])
    assert cli_json("verify", "out")["ok"]


def test_an_exports_header_may_be_in_upper_case():
    runs = pd.read_csv(DATA / "exports" / "mlflow.csv").rename(columns=str.upper)
    result = compared(write("runs.csv", runs.to_csv(index=False)), "--score", "test_loss", "--select-by", "val_loss")
    assert result["p_value"] == 30 / 256


def test_a_choice_by_validation_loss_goes_with_a_test_accuracy():
    good, bad = LONG.assign(val_loss=1, acc=LONG.loss, lr=0.1), LONG.assign(val_loss=2, acc=0.0, lr=1.0)
    file = write("runs.csv", pd.concat([bad, good]).drop(columns="loss").to_csv(index=False))
    result = compared(file, "--score", "acc", "--select-by", "val_loss", "--higher-is-better")
    assert result["per_seed_diffs"] == list(WIDE.mine - WIDE.adam)


def wandb_runs():
    table = LONG.assign(Name=LONG.method + "-lr0.01-seed" + LONG.seed.astype(str), State="finished")[
        ["Name", "State", "loss"]
    ]
    others = pd.DataFrame(
        {"Name": ["adam-lr0.01-seed3", "mine-v2b-seed1"], "State": ["crashed", "finished"], "loss": 9}
    )
    return [write("runs.csv", pd.concat([others, table]).to_csv(index=False))]


def wandb_chart():
    curves = {
        f"{arm}_s{seed} - val/loss{end}": [9, loss]
        for seed, arm, loss in LONG.to_numpy()
        for end in ("", "__MIN", "__MAX")
    }
    return [write("chart.csv", pd.DataFrame({"Step": [10, 20], **curves}).to_csv(index=False))]


def mlflow_page():
    table = LONG.assign(loss="'-" + LONG.loss.astype(str), Status="FINISHED")
    return [write("runs.csv", table.to_csv(index=False))]


def tensorboard_downloads():
    return [
        write(f"run-{arm}_{seed}-tag-loss.csv", f"Wall time,Step,Value\n1.5,10,9\n2.5,20,{loss}\n")
        for seed, arm, loss in LONG.to_numpy()
    ]


def tensorboard_events():
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for seed, arm, loss in LONG.to_numpy():
        writer = EventFileWriter(f"logs/{arm}/seed{seed}")
        for step, value in ((10, 9), (20, loss)):
            writer.add_event(Event(step=step, summary={"value": [{"tag": "loss", "simple_value": value}]}))
        writer.close()
    return ["logs"]


def a_file_for_each_arm():
    return [write(f"{arm}.csv", rows[["seed", "loss"]].to_csv(index=False)) for arm, rows in LONG.groupby("method")]


@pytest.mark.parametrize(
    "export", [wandb_runs, wandb_chart, mlflow_page, tensorboard_downloads, tensorboard_events, a_file_for_each_arm]
)
def test_every_shape_of_export_gives_the_same_pairs(export):
    sign = -1 if export is mlflow_page else 1
    assert compared(*export())["per_seed_diffs"] == pytest.approx(sign * (WIDE.mine - WIDE.adam), abs=1e-6)


def test_a_chart_of_grouped_runs_is_refused():
    file = write("chart.csv", "Step,adam - loss,adam - loss__MIN,adam - loss__MAX\n1,2,1,3\n2,1,0,2\n")
    assert "mean over a group" in compared(file, code=2)["error"]


def test_runs_without_shared_seeds_get_an_unpaired_test_when_asked():
    runs = LONG.assign(seed=range(20))[:-3]
    result = compared(write("runs.csv", runs.to_csv(index=False)), "--unpaired", "--out", "out")
    groups = [runs.loss[runs.method == arm] for arm in ("mine", "adam")]
    welch = stats.ttest_ind(*groups, equal_var=False, method=stats.PermutationMethod(n_resamples=np.inf))
    assert not result["paired"] and result["p_value"] == pytest.approx(welch.pvalue, abs=0.01)
    cli("report", "out", "--paper")
    assert "share no seeds" in Path("out/methods.md").read_text()


def test_several_ideas_on_several_tracks():
    runs = pd.concat([LONG, LONG[LONG.method == "adam"].assign(method="worse", loss=lambda rows: rows.loss * 1.2)])
    runs = pd.concat([runs.assign(task="a"), runs.assign(task="b", loss=runs.loss**2)[runs.seed < 8]])
    file = write("runs.csv", runs.to_csv(index=False))
    result = cli_json("compare", file, "--baseline", "adam", "--by", "task", "--out", "out")
    assert len(result["results"]) == 4
    for row in result["results"]:
        wide = runs[runs.task == row["track"]].pivot(index="seed", columns="method", values="loss")
        exact = stats.permutation_test([wide[row["idea"]] - wide.adam], np.mean, permutation_type="samples")
        assert row["comparison"]["p_value"] == pytest.approx(exact.pvalue)
    assert {each["idea"]: each["harms_in"] for each in result["overall"]} == {"mine": [], "worse": ["a", "b"]}
    again = cli_json(*shlex.split(jb.Report.load("out").how_to_run)[1:])
    assert again["overall"] == result["overall"] and cli_json("verify", "out")["ok"]


SWEEP = pd.concat([LONG.assign(lr=lr, loss=LONG.loss + extra) for lr, extra in ((0.1, 0), (0.2, 0.5))])
SWEEP = SWEEP.assign(val_loss=SWEEP.loss + 0.01).reset_index(drop=True)
SELECT = (*ARMS, "--score", "loss", "--select-by", "val_loss")


def test_scikit_learns_negated_errors_are_better_when_higher():
    table = SWEEP.assign(loss=-SWEEP.loss, val_loss=-SWEEP.val_loss).rename(columns={"val_loss": "neg_log_loss"})
    file = write("runs.csv", table.rename(columns={"loss": "neg_mean_squared_error"}).to_csv(index=False))
    flags = ("--score", "neg_mean_squared_error", "--select-by", "neg_log_loss", "--higher-is-better")
    result = cli_json("compare", file, *ARMS, *flags)
    assert result["baseline_mean"] == pytest.approx(-WIDE.adam.mean()) and not result["warnings"]
    assert column_names.lower_is_better("neg_log_likelihood") and column_names.lower_is_better("false_negatives")


def test_a_selection_in_the_wrong_direction_shows_in_the_scores():
    file = write("runs.csv", SWEEP.assign(val_loss=-SWEEP.val_loss).to_csv(index=False))
    assert "pick their worse runs" in cli_json("compare", file, *SELECT)["warnings"][0]


@pytest.mark.parametrize(
    ("state", "message"),
    [(state, "no finished run") for state in ("TIMEOUT", "CANCELLED", "OUT_OF_MEMORY", "aborted")]
    + [(state, "does not say whether") for state in ("stopped", "terminated")],
)
def test_a_run_that_ended_early_is_never_taken_for_finished(state, message):
    table = LONG.assign(status=[state, *["COMPLETED"] * 19])
    assert message in cli("compare", write("runs.csv", table.to_csv(index=False)), *ARMS, code=2).output


def test_a_seed_does_not_choose_among_tasks():
    file = write("runs.csv", SWEEP.assign(dataset=SWEEP.lr.map({0.1: "easy", 0.2: "hard"})).to_csv(index=False))
    assert "Pass --by 'dataset'" in cli("compare", file, *SELECT, code=2).output


def test_copies_are_noticed_after_a_selection_and_without_pairs():
    copied = SWEEP.assign(loss=SWEEP.lr + (SWEEP.method == "adam") * 0.137)
    assert "repeat another" in str(cli_json("compare", write("a.csv", copied.to_csv(index=False)), *SELECT)["warnings"])
    twice = pd.concat([LONG, LONG]).drop(columns="seed").to_csv(index=False)
    assert "repeat another" in str(cli_json("compare", write("b.csv", twice), *ARMS, "--unpaired")["warnings"])


def test_a_spread_is_no_idea_and_what_is_left_out_is_named():
    table = WIDE.assign(adam_std=0.01, dropout=WIDE.mine).to_csv(index=False)
    result = cli_json("compare", write("runs.csv", table), "--baseline", "adam")
    assert [row["idea"] for row in result["results"]] == ["mine"] and "'adam_std', 'dropout'" in str(result["notes"])


def test_a_list_in_another_column_does_not_turn_decimals_into_thousands():
    table = LONG.assign(loss=LONG.loss + 1, hidden="64,64").to_csv(index=False, float_format="%.3f")
    file = write("runs.csv", table)
    assert "--decimal" in cli("compare", file, *ARMS, code=2).output
    assert cli_json("compare", file, *ARMS, "--decimal", ".")["baseline_mean"] < 3


def test_a_score_that_stopped_early_is_noticed_beside_a_longer_curve():
    for row in LONG.itertuples():
        for tag, last in (("train", 1000), ("loss", 10 if (row.method, row.seed) == ("adam", 3) else 1000)):
            write(f"runs/run-{row.method}_seed{row.seed}-tag-{tag}.csv", f"Wall time,Step,Value\n1.5,{last},{row.loss}")
    assert "as they ended: adam_seed3." in cli_json("compare", "runs", *ARMS, "--score", "loss")["warnings"][0]


def test_a_run_whose_arm_is_misspelled_is_not_dropped_in_silence():
    table = SWEEP.assign(method=["adma", *SWEEP.method[1:]]).to_csv(index=False)
    assert "Left out the runs of 'adma'." in cli_json("compare", write("runs.csv", table), *SELECT)["notes"]
