"""The error rates in docs/calibration.md. About an hour on 2 cores, and it resumes if it is stopped."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import optax
from common import jbench, publish, table
from sklearn.datasets import load_breast_cancer

import jbench as jb
from jbench import calibration, screening, store, wording
from jbench.protocol import Design, enter, judge
from jbench.sweeps import Runner

RECURRENT = "dynamics:width=16,window=8"


def cells(result: dict[str, Any], rows: str, key: str, value: str) -> dict[Any, dict[Any, Any]]:
    grouped: dict[Any, dict[Any, Any]] = {}
    for row in result[rows]:
        grouped.setdefault(row[key], {})[row["seeds"]] = row[value]
    return grouped


def rates(part: str, *arguments: object) -> None:
    """`studies` beside `classic`, on one track."""
    experiments, seeds = (100, "16") if part == "recurrent" else (400, "8,16,64")
    studies = jbench("calibrate", *arguments, "--experiments", experiments, "--seeds", seeds)
    classic = jbench(
        "calibrate", *arguments, "--experiments", experiments // 10, "--seeds", seeds, "--protocol", "classic"
    )
    counts = list(dict.fromkeys(row["seeds"] for row in studies["placebos"]))

    def shares(row: dict[Any, Any]) -> list[str]:
        return [wording.share(row[n]) if n in row else "" for n in counts]

    wrong = [
        [result["protocol"], name, next(iter(row.values()))["of"], *shares(row)]
        for result in (studies, classic)
        for name, row in cells(result, "placebos", "placebo", "false_positive").items()
        if result is studies or name == "learning rate in disguise"
    ]
    planted = [
        [f"{effect:g}%", label, *shares(row)]
        for value, label in (("power", "found"), ("coverage", "covered"))
        for effect, row in cells(studies, "planted", "effect_pct", value).items()
    ]
    heads = [f"{n} seeds" for n in counts]
    tables = table(["protocol", "placebo", "experiments", *heads], wrong), table(["planted gain", "", *heads], planted)
    publish("calibration.md", part, "\n\n".join(tables))


def closer_look() -> None:
    """Twice the experiments at the default number of seeds. The first half are those of `rates`."""
    result = jbench("calibrate", "--track", "tabular", "--experiments", 800, "--seeds", 16, "--rate-only")
    rows = [
        [
            row["placebo"],
            row["false_positive"]["of"],
            *(wording.share(row[k]) for k in ("false_positive", "false_better")),
        ]
        for row in result["placebos"]
    ]
    rows += [
        [f"{row['effect_pct']:g}% planted, covered", 800, wording.share(row["coverage"]), ""]
        for row in result["planted"]
    ]
    publish("calibration.md", "closer", table(["at 16 seeds", "experiments", "rate", 'false "better"'], rows))


@jb.arm(lr=jb.log_range(1e-4, 1e-1))
def less_momentum(model: Any, lr: float) -> jb.Recipe:
    """A real gain on `tabular`, whose 48 steps are too few for Adam's usual momentum."""
    return jb.Recipe(model, optax.adam(lr, b1=0.7))


def screens(repeats: int = 15, placebos: int = 20) -> None:
    """The screen's own rule on real training, in one process so that nothing is traced twice."""
    runner, found, wrong, gains = Runner(jb.load_track("tabular"), store=store.ResultStore()), [], [], []
    for repeat in range(repeats):
        factors = 10 ** np.random.default_rng(repeat).uniform(-2, 2, placebos)
        arms = {f"placebo {i}": calibration.disguised.over(factor=[f]) for i, f in enumerate(factors)}
        arms["gain"] = less_momentum

        def attempt(row: dict[str, Any], n: int, preliminary: bool, arms: Any = arms, seed: int = repeat) -> Any:
            design, arm = Design(n, 10_000 + seed, preliminary=preliminary), arms[row["idea"]]
            baseline, idea = (
                enter(runner, jb.adam, design, n, arm, "baseline"),
                enter(runner, arm, design, n, jb.adam, "idea"),
            )
            return {
                "comparison": judge(baseline.test, idea.test, runner.constant(jb.adam, baseline.runs), True)[
                    1
                ].to_dict()
            }

        results = screening.screen([{"idea": name, "track": "tabular"} for name in arms], attempt)["results"]
        helped = {row["idea"] for row in results if row["practical_verdict"] == "helps"}
        found.append("gain" in helped)
        wrong.append(bool(helped - {"gain"}))
        gains += [row["delta_pct"] for row in results if row["idea"] == "gain"]
    row = [
        repeats,
        wording.percent(np.mean(gains)),
        *(wording.share(calibration.rate(each)) for each in (found, wrong)),
    ]
    publish("calibration.md", "screens", table(["screens", "the real gain", "found", 'any false "helps"'], [row]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tabular", "closer", "table", "recurrent", "screens"])
    with tempfile.TemporaryDirectory() as folder, store.compilation_cache():
        file = Path(folder) / "breast_cancer.csv"
        load_breast_cancer(as_frame=True).frame.to_csv(file, index=False)
        tracks = {
            "tabular": ("--track", "tabular"),
            "table": ("--data", file, "--target", "target", "--epochs", 10, "--rate-only"),
            "recurrent": ("--track", RECURRENT, "--rate-only"),
        }
        for part in parser.parse_args().parts:
            rates(part, *tracks[part]) if part in tracks else {"screens": screens, "closer": closer_look}[part]()


if __name__ == "__main__":
    main()
