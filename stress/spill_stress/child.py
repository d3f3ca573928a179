"""One attempt as a whole process, set up as the `spill` command is."""

import pickle
import sys
from pathlib import Path

from spill.cli import configure_process


def main(folder: Path) -> None:
    configure_process(without_pandas=sys.argv[2:] != ["with-pandas"])
    import click

    from spill.cli.failures import ReportingGroup
    from spill.runtime.compiling import load_all_kernels
    from spill_memory import system
    from spill_stress.attempt import Attempt
    from spill_stress.operator import load_operator

    job, fault = pickle.loads((folder / "request").read_bytes())

    @click.group(cls=ReportingGroup, invoke_without_command=True)
    def attempt() -> None:
        if job.operator:
            load_operator(job.operator)
            load_all_kernels()
        else:
            system.keep_free_heap()
        baseline_bytes = system.resident_bytes()
        outcome = Attempt(job, folder, fault).run([None] * len(job.layouts))
        outcome.baseline_bytes = baseline_bytes if job.operator else 0
        (folder / "outcome").write_bytes(pickle.dumps(outcome))

    attempt([])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
