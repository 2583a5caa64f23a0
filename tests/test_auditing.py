"""`verify`."""

import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from scipy import stats
from support import DATA, ROOT, cli, cli_json, finish, quick_idea, script_idea, start, write

import jbench as jb
from jbench.reporting import reruns
from jbench.reporting.audit import Audit
from jbench.reporting.report import schema

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.mark.parametrize("name", ["rotational", "koopman", "contraction"])
def test_sound_version_1_reports_pass_with_warnings(name):
    warnings = " ".join(cli_json("verify", DATA / "version1" / f"{name}.txt")["warnings"])
    assert "edge of its grid" in warnings and "evaluation seeds" in warnings
    assert ("unequal" in warnings) == (name == "rotational")


def test_faulty_version_1_reports_fail():
    fields = {each["field"] for each in cli_json("verify", DATA / "version1" / "tangent.txt", code=1)["failures"]}
    assert {"comparison.per_seed_diffs[7]", "baseline.full.mean", "idea.std"} <= fields
    assert "p = 0.094, which changes the verdict" in cli("verify", DATA / "version1" / "gated_lift.txt", code=1).stdout


def test_sorted_keys_pass_and_swapped_values_fail():
    text = json.dumps(json.loads((DATA / "version2.json").read_text(encoding="utf-8")), sort_keys=True)
    assert cli_json("verify", write("sorted.json", text))["ok"]
    swapped = text.replace("lr=0.00565, alpha=0.6", "lr=0.6, alpha=0.00565")
    (failure,) = cli_json("verify", write("swapped.json", swapped), code=1)["failures"]
    assert failure["field"] == "metrics.idea"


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
    report = jb.benchmark(quick_idea(), 8, out="run")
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
    quick_idea(optimizer="optax.adam(lr, b1=0.1)")
    assert "rerun idea.per_seed" in cli("verify", "run", "--rerun", code=1).stdout


def test_a_sentence_that_claims_another_verdict_fails():
    report = json.loads((DATA / "version2.json").read_text())
    bench = report["bench_report"]
    assert not report["worked"]
    report["verdict"] = f"{bench['idea_name']} beats the tuned baseline on {bench['track']}. By far."
    failures = cli_json("verify", write("report.json", json.dumps(report)), code=1)["failures"]
    assert [each["field"] for each in failures] == ["verdict"]


def stored():
    return json.loads((DATA / "version2.json").read_text())


def test_the_shipped_schema_is_current_and_fits_version_2():
    def normalised(node):
        """msgspec's versions indent a description, order a union and show an empty default in their own ways."""
        if node.get("default") == {}:
            del node["default"]
        if isinstance(node.get("description"), str):
            node["description"] = node["description"].split()
        node.get("anyOf", []).sort(key=lambda option: json.dumps(option, sort_keys=True))
        return node

    shipped = json.loads((ROOT / "jbench/report.schema.json").read_text(), object_hook=normalised)
    assert shipped == json.loads(json.dumps(schema()), object_hook=normalised)
    jsonschema.validate(stored(), schema())


@pytest.mark.parametrize(
    "edit",
    [
        lambda report: report.update(verdict=re.sub(r"\d+\.\d+", "0.001", report["verdict"])),
        lambda report: report["metrics"].update(idea=re.sub(r"\d+\.\d+", "0.001", report["metrics"]["idea"])),
        lambda report: report["bench_report"]["reproduce"].update(seeds=[7, 7]),
        lambda report: report["bench_report"]["reproduce"]["seeds"].reverse(),
        lambda report: report["bench_report"].update(looks=[]),
        lambda report: report["bench_report"]["constant"]["per_seed"].pop(),
        lambda report: report["bench_report"]["idea"].update(diverged_seeds=[99]),
        lambda report: report["bench_report"]["comparison"].update(score_dtype="text"),
        lambda report: report["bench_report"]["comparison"].update(margin={"percent": "two"}),
        lambda report: report["bench_report"].pop("baseline"),
    ],
)
def test_an_edit_or_damage_fails_in_words_and_is_not_published(edit):
    edit(report := stored())
    file = write("report.json", json.dumps(report))
    assert cli_json("verify", file, code=1)["failures"]
    refusal = cli("report", file, "--paper", code=(1, 2)).stderr
    assert "verify" in refusal or "schema" in refusal


@pytest.mark.parametrize(
    ("device", "shift", "passes"),
    [("1 x cpu", 0, False), ("1 x TPU v5", 0, True), ("1 x TPU v5", 0.1, False)],
)
def test_an_accelerators_rerun_may_move_single_seeds_and_not_their_mean(device, shift, passes):
    report, again, audit = stored(), stored(), Audit(exact=True)
    report["bench_report"]["reproduce"]["device"] = device
    idea = again["bench_report"]["idea"]
    moves = shift + 0.01 * (-1) ** np.arange(len(idea["per_seed"]))
    idea["per_seed"] = (idea["per_seed"] * (1 + moves)).tolist()
    reruns.compare_reruns(audit, jb.Report(report), jb.Report(again))
    assert (not audit.failures) == passes


def test_a_version_1_sweep_may_lack_its_settings():
    baseline = {"full": {"per_seed": [1, 2, 3, 4, 5, 6.5]}, "sweep": [{"mean": 2.0}, 3]}
    old = {"bench_version": 1, "baseline": baseline, "idea": {"per_seed": [1, 2, 3, 4, 5, 6]}}
    assert cli_json("verify", write("old.json", json.dumps(old)))["ok"]


@pytest.mark.slow
def test_the_released_command_as_users_get_it_repeats_its_scores():
    """The rotating arms amplify rounding: another JAX or CPU moves a seed by up to 20%, in the released code too."""
    released = jb.Report.load(DATA / "rotational2.json")
    again = jb.Report(finish(start("run", "rotational", "--out", "run", "--json", XLA_FLAGS="")))
    assert again.scores("baseline") == pytest.approx(released.scores("baseline"), rel=1e-3)
    for role in ("idea", "off"):
        scores = released.scores(role)
        assert np.mean(again.scores(role)) == pytest.approx(np.mean(scores), abs=2 * stats.sem(scores))
    assert released.keys() < again.keys() and released.bench_report.keys() < again.bench_report.keys()
    assert jb.Report.load("run").version == 3


def test_an_older_report_of_another_experiment_is_kept():
    first = cli_json("run", script_idea("idea"), "--seeds", 6)
    first["bench_report"]["reproduce"] |= {"experiment": "of another release", "versions": {"jbench": "0.0"}}
    kept = Path(write("run/report.json", json.dumps(first))).read_bytes()
    cli("run", "idea.py", "--seeds", 6, "--seed", 1, "--out", "run", code=2)
    cli("run", "idea.py", "--seeds", 6, "--set", "lr=0.01", "--out", "run", code=2)
    assert Path("run/report.json").read_bytes() == kept
    cli("run", "idea.py", "--seeds", 6, "--out", "run")
