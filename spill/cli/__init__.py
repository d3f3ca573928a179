"""The `spill` command. Nothing heavy is imported until a command runs, so that help is instant."""

import os


def main() -> None:
    # These are read once, when their libraries load. The library itself leaves its host's alone.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from spill.cli.commands import spill

    spill(prog_name="spill")
