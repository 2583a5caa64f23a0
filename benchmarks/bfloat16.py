"""Verdicts and placebos in bfloat16, for docs/performance.md. It takes about half an hour on 2 cores, and resumes.

usage: python benchmarks/bfloat16.py
"""

from calibration import false_verdicts
from common import jbench, publish, table

EXPERIMENTS = 400


def verdict(idea: str, precision: str) -> list[str]:
    report = jbench("run", idea, "--track", "language", "--precision", precision)
    found = report["bench_report"]["comparison"]
    change = f"{found['delta_pct']:+.2f}% ({found['ci_low_pct']:+.2f}% to {found['ci_high_pct']:+.2f}%)"
    return [f"`{idea}`", precision, report["practical_verdict"], change, f"{found['p_value']:.2g}"]


def main() -> None:
    rows = [verdict(idea, precision) for idea in ("muon", "swiglu") for precision in ("float32", "bfloat16")]
    publish("performance.md", "bfloat16", table(["idea", "precision", "verdict", "change in test loss", "p"], rows))
    options = ("--precision", "bfloat16", "--rate-only", "--seeds", 8, "--experiments", EXPERIMENTS)
    placebos = jbench("calibrate", "--track", "tabular", *options)
    publish("performance.md", "bfloat16-placebos", false_verdicts([8], placebos))


if __name__ == "__main__":
    main()
