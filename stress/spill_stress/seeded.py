"""One seed: a case run cleanly, then again with faults at points that it is known to reach."""

import tempfile
from pathlib import Path

import numpy as np

from spill_stress.attempt import CALLER_FAULTS
from spill_stress.cases import make_case, size_of_case, some
from spill_stress.faults import FILE_FAULTS, SIGNALS, Fault
from spill_stress.trial import Trial, Verdict

_SHARE_WITH_FAULTS = 0.3


def seconds_allowed(seed: int, operator: str | None = None) -> int:
    """After which a case counts as hung."""
    return 60 if size_of_case(seed, operator) == "tiny" and not operator else 600


def run_seed(seed: int, operator: str | None = None, folder: str | None = None) -> Verdict:
    case, rng = make_case(seed, operator), np.random.default_rng([seed, 1])
    with tempfile.TemporaryDirectory(prefix="spill-stress-", dir=folder) as scratch:
        trial = Trial(case, Path(scratch), seed)
        chances = trial.run_clean().chances
        takes_signals = case.job.is_child and not operator
        kinds = list(SIGNALS) if takes_signals else [*FILE_FAULTS, *CALLER_FAULTS]
        possible = [kind for kind in kinds if chances[kind]]
        has_faults = operator or rng.random() < _SHARE_WITH_FAULTS
        for kind in some(rng, possible, 1, 3 if operator else 1) if has_faults else ():
            if not trial.verdict.problems:
                trial.run(Fault(kind, int(rng.random() * chances[kind])))
    trial.verdict.counts["cases"] += 1
    if trial.verdict.problems:
        trial.verdict.problems.append(f"the job was {trial.job}")
    return trial.verdict
