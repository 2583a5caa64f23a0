from functools import lru_cache
from jbench import sweeps, training, store
from jbench.plans import Plan
fit=training.fit
@lru_cache
def _r(t,p): return sweeps.Runner(t,p)
def sweep(t,a,s,seeds,chunk=None):
    with store.compilation_cache(): return sweeps.sweep(_r(t,Plan(chunk=chunk)),a,s,seeds)
