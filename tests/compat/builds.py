"""Today's build and those of the releases. `./run test compat` makes them all."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Daemon, find_program
from harness.programs import PATIENCE_S, ROOT

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Build:
    name: str
    source: Path
    output: Path

    @property
    def include(self) -> Path:
        return self.source / "include"

    @property
    def lib(self) -> Path:
        return self.output / "lib"

    @property
    def python(self) -> Path:
        return self.output / "python"

    @property
    def gpud(self) -> Path:
        return self.output / "bin/gpud"

    @property
    def cli(self) -> Path:
        return self.output / "bin/gpud-cli"

    def daemon(self, *arguments: Any, **options: Any) -> Daemon:
        """Takes Daemon's arguments. Its `client` always uses today's library."""
        return Daemon(*arguments, program=str(self.gpud), **options)


def find_today() -> Build:
    return Build("today", ROOT, find_program("gpud").parents[1])


def find_releases() -> list[Build]:
    lines = (HERE / "releases.txt").read_text().splitlines()
    folders = {line: ROOT / f"build-release-{line}" for line in lines if line and line[0] != "#"}
    return [Build(commit, path / "source", path / "build") for commit, path in folders.items()]


def environment(**variables: object) -> Mapping[str, str]:
    """Leaves out the variables that could lead a program to another daemon or another library."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("GPUD_", "LD_LIBRARY_PATH"))}
    return kept | {name: str(value) for name, value in variables.items()}


def attempt(*command: object, **variables: object) -> subprocess.CompletedProcess[str]:
    """Runs a program with these environment variables. It may fail."""
    return subprocess.run(
        [str(word) for word in command],
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        check=False,
    )


def run(*command: object, **variables: object) -> str:
    """Returns the output of a program that must succeed."""
    done = attempt(*command, **variables)
    assert done.returncode == 0, f"{done.args} exited with {done.returncode}:\n{done.stderr}"
    return done.stdout
