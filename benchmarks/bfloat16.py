"""Verdicts and placebos in bfloat16, for docs/performance.md. It takes about 20 minutes on 2 cores, and resumes.

usage: python benchmarks/bfloat16.py
"""

from calibration import false_verdicts
from common import jbench, publish, table

EXPERIMENTS = 200


def verdict(idea: str) -> list[str]:
    report = jbench("run", idea, "--track", "language", "--precision", "bfloat16")
    found = report["bench_report"]["comparison"]
    change = f"{found['delta_pct']:+.2f}% ({found['ci_low_pct']:+.2f}% to {found['ci_high_pct']:+.2f}%)"
    return [f"`{idea}`", report["practical_verdict"], change, f"{found['p_value']:.2g}"]


def main() -> None:
    rows = [verdict(idea) for idea in ("muon", "swiglu")]
    publish("performance.md", "bfloat16", table(["idea", "verdict in bfloat16", "change in test loss", "p"], rows))
    options = ("--precision", "bfloat16", "--rate-only", "--seeds", 8, "--experiments", EXPERIMENTS)
    placebos = jbench("calibrate", "--track", "tabular", *options)
    publish("performance.md", "bfloat16-placebos", false_verdicts([8], placebos))


if __name__ == "__main__":
    main()
