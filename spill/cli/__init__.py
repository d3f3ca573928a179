"""The `spill` command. Nothing heavy is imported until a command runs, so that help is instant."""

import os


def configure_process() -> None:
    """These are read once, when their libraries load. As a library, spill leaves them alone."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def main() -> None:
    configure_process()
    from spill.cli.commands import spill

    spill(prog_name="spill")
