"""`compare` and `verify`."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import DATA, cli, cli_json, idea_file, write

import jbench as jb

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


def test_compare_can_count_a_missing_score_as_the_worst_and_starts_no_trainer():
    write("scores.csv", WIDE.assign(mine=WIDE.mine.where(WIDE.seed != 7)).to_csv(index=False))
    script = "import sys; from jbench.cli import app; app(standalone_mode=False); assert 'flax' not in sys.modules"
    out = subprocess.check_output(
        [sys.executable, "-c", script, "compare", "scores.csv", *ARMS, "--diverged", "worst", "--json"]
    )
    worst = max(WIDE.adam.max(), WIDE.mine.drop(7).max())
    assert json.loads(out)["per_seed_diffs"][7] == worst - WIDE.adam[7]


@pytest.mark.parametrize("name", ["rotational", "koopman", "contraction"])
def test_sound_version_1_reports_pass_with_warnings(name):
    warnings = " ".join(cli_json("verify", DATA / "version1" / f"{name}.txt")["warnings"])
    assert "edge of its grid" in warnings and "evaluation seeds" in warnings
    assert ("unequal" in warnings) == (name == "rotational")


def test_faulty_version_1_reports_fail():
    fields = {each["field"] for each in cli_json("verify", DATA / "version1" / "tangent.txt", code=1)["failures"]}
    assert {"comparison.per_seed_diffs[7]", "baseline.full.mean", "idea.std"} <= fields
    assert "p = 0.094, which changes the verdict" in cli("verify", DATA / "version1" / "gated_lift.txt", code=1).stdout


def test_rounding_passes():
    text = (DATA / "version1" / "koopman.txt").read_text(encoding="utf-8")
    rounded = json.loads(text[text.index("{") :], parse_float=lambda digits: float(f"{float(digits):.4g}"))
    assert cli_json("verify", write("rounded.json", json.dumps(rounded)))["ok"]


@pytest.mark.parametrize(
    "content", ["", "[1]", '{"a": 1}', '{"bench_report": {}}', '{"bench_report": {"bench_version": 9}}']
)
def test_what_is_no_report_is_bad_input(content):
    assert "report" in cli("verify", write("x.json", content), code=2).stderr.replace("version", "report")


def test_a_fresh_report_passes_and_any_tampering_fails():
    report = jb.benchmark(idea_file(), 8, out="run")
    assert cli_json("verify", "run", "--rerun")["ok"]
    for path, value in [
        (("bench_report", "idea", "per_seed", 2), report.scores("idea")[2] * 1.00001),
        (("bench_report", "baseline", "full", "per_seed", 0), None),
        (("bench_report", "comparison", "p_value"), 0.0001),
        (("bench_report", "comparison", "alpha"), 0.5),
        (("worked",), not report.worked),
    ]:
        changed = node = report.to_dict()
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value
        assert cli_json("verify", write("changed.json", json.dumps(changed)), code=1)["failures"]
    idea_file(optimizer="optax.adam(lr, b1=0.1)")
    assert "rerun idea.per_seed" in cli("verify", "run", "--rerun", code=1).stdout


def test_a_sentence_that_claims_another_verdict_fails():
    report = json.loads((DATA / "version2.json").read_text())
    bench = report["bench_report"]
    assert not report["worked"]
    report["verdict"] = f"{bench['idea_name']} beats the tuned baseline on {bench['track']}. By far."
    failures = cli_json("verify", write("report.json", json.dumps(report)), code=1)["failures"]
    assert [each["field"] for each in failures] == ["verdict"]
