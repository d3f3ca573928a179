"""Each test runs a tiny kernel of its own in fresh processes, with a cache of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from spill_kernels.cpu import PORTABLE_CPUS, Cpu

_KERNEL = """
    import logging
    from helpers import answer
    from spill_kernels import kernel
    from spill_rowformat.varint import _spread

    logging.basicConfig(level=logging.INFO)

    @kernel
    def ask(number: int) -> int:
        return answer() + _spread(number)
"""
_HELPER = """
    from spill_kernels import inline

    ANSWER = {}

    @inline
    def answer() -> int:
        return ANSWER
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "question.py").write_text(textwrap.dedent(_KERNEL))
    (tmp_path / "helpers.py").write_text(textwrap.dedent(_HELPER.format(1000)))

    def start(code="import question; print(question.ask(128))", **settings):
        environment = {
            "SPILL_CACHE_DIR": str(tmp_path / "cache"),
            "TMPDIR": str(tmp_path),
            **settings,
        }
        command = [sys.executable, "-B", "-c", code]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | environment, **pipes)

    return start


def outcome(process):
    """The kernel's result, and whether it had to be compiled."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return int(output), "Compiling" in errors


def test_four_cold_starts_compile_once(start):
    assert sorted(map(outcome, [start() for _ in range(4)])) == [(1256, False)] * 3 + [(1256, True)]


def test_a_truncated_entry_and_an_edit_in_another_file_both_recompile(start, tmp_path):
    outcome(start())
    (entry,) = (tmp_path / "cache").glob("ask-*")
    entry.write_bytes(entry.read_bytes()[:-10])
    assert outcome(start()) == (1256, True)
    (tmp_path / "helpers.py").write_text(textwrap.dedent(_HELPER.format(2000)))
    assert outcome(start()) == (2256, True)


def test_without_a_writable_home_the_temporary_folder_serves(start):
    homeless = {"SPILL_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": "/dev/null"}
    assert [outcome(start(**homeless)) for _ in range(2)] == [(1256, True), (1256, False)]


def test_a_temporary_folder_that_others_can_write_is_not_trusted(start, tmp_path):
    (shared := tmp_path / f"spill-kernels-{os.getuid()}").mkdir()
    shared.chmod(0o777)
    assert outcome(start(SPILL_CACHE_DIR="/dev/null/cache")) == (1256, True)
    assert os.listdir(shared) == []


def test_asking_for_pdep_on_a_processor_without_it(start):
    assert outcome(start(NUMBA_CPU_NAME="generic", SPILL_VARINT="pdep", NUMBA_DISABLE_JIT="1")) == (
        1256,
        True,
    )


def test_the_path_is_chosen_by_model_and_not_by_flag():
    models = ["znver1", "znver2", "bdver4", "znver3", "icelake-server"]
    assert [Cpu(name, "+avx2,+bmi2").has_fast_pdep for name in models] == [False] * 3 + [True] * 2
    assert not Cpu("sandybridge", "+avx,-bmi2").has_fast_pdep


def test_a_portable_cache_serves_this_processor_and_need_not_be_writable(start, tmp_path):
    outcome(start(NUMBA_CPU_NAME="generic"))
    stored = {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()}
    (tmp_path / "cache").chmod(0o555)
    assert outcome(start()) == (1256, False)
    assert {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()} == stored


def test_a_level_is_used_only_by_a_processor_that_has_all_of_it():
    haswell = Cpu("haswell", f"{PORTABLE_CPUS['x86-64-v3'].features},+aes,-avx512f")
    runnable = [name for name, level in PORTABLE_CPUS.items() if haswell.can_run(level)]
    assert runnable == ["x86-64-v3", "x86-64-v2", "generic"]


def test_a_kernel_that_does_not_compile_is_named(start, tmp_path):
    (tmp_path / "helpers.py").write_text(textwrap.dedent(_HELPER.format("[]")))
    _, errors = start().communicate()
    assert "compiling the kernels failed" in errors
    assert "ANSWER" in errors


def test_a_thread_that_outlives_the_main_one_compiles_whatever_its_children_print(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; '-m' in sys.orig_argv and print('hello')"
    )
    late = "threading.main_thread().join() or print(question.ask(128))"
    code = f"import question, threading; threading.Thread(target=lambda: {late}).start()"
    assert outcome(start(code, PYTHONPATH=str(tmp_path))) == (1256, True)
