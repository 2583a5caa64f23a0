"""The figure in the optimizer tutorial, from `jbench run muon --track language --speedup`."""

from common import ROOT

import jbench as jb
from jbench.reporting.rendering.pages import plots

if __name__ == "__main__":
    report = jb.benchmark("muon", track="language", speedup=True)
    print(report)
    (ROOT / "docs/muon.svg").write_bytes(plots(report.findings)[0].render("svg"))
