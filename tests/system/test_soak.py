"""A short run of tests/slow/soak.py."""

import subprocess
import sys

import pytest

from harness import find_program
from harness.programs import PATIENCE_S, ROOT


def has_sanitizer():
    program = find_program("gpud").read_bytes()
    return b"__asan_init" in program or b"__tsan_init" in program


def soak(*flags):
    command = [sys.executable, ROOT / "tests/slow/soak.py", "--device", "cpu", "--seconds", "0"]
    return subprocess.run(
        [*command, *flags], capture_output=True, text=True, timeout=PATIENCE_S, check=False
    )


def test_memory_stays_flat_while_clients_and_models_come_and_go():
    # A sanitizer keeps freed memory, so only the counters mean anything. It finds leaks itself.
    done = soak(*(["--rounds", "3", "--rise", "inf"] if has_sanitizer() else ["--rounds", "6"]))
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_planted_leak_fails_the_same_check():
    if has_sanitizer():
        pytest.skip("resident memory rises by itself under a sanitizer")
    done = soak("--rounds", "6", "--rise", "8", "--leak")
    assert done.returncode == 1
    assert "RISES" in done.stdout, done.stdout + done.stderr
