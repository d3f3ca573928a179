"""The `spill` command. Nothing heavy is imported until a command runs, so that help is instant."""

import os
import signal
import sys


class _WithoutPandas:
    """pyarrow imports pandas if it can, which would cost time and memory for nothing."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the spill command does without pandas", name=name)


def configure_process(*, without_pandas: bool = True) -> None:
    """These are read once, when their libraries load. As a library, spill leaves them alone."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if without_pandas:
        sys.meta_path.insert(0, _WithoutPandas())


def stop_quietly_at_ctrl_c() -> None:
    """Until a command runs, there is nothing to tidy."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def main() -> None:
    stop_quietly_at_ctrl_c()
    configure_process()
    from spill.cli.commands import spill

    spill(prog_name="spill")
