"""Which interpreter `make` builds .venv with."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT


def make(*arguments):
    command = [shutil.which("make"), ".venv/installed", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"})


def interpreter(path, disguise=""):
    """Writes a program that takes `-c CODE` as this Python does, after the statement `disguise`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!{sys.executable} -S\nimport sys\n{disguise}\nexec(sys.argv[2])\n")
    Path(path).chmod(0o755)
    return f"PYTHON={Path(path).absolute()}"


@pytest.fixture(autouse=True)
def _checkout(_own_folder):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    interpreter(".venv/bin/python")


@pytest.mark.parametrize("minor", [10, 14])
def test_an_unsupported_python_is_refused_before_anything_is_removed(minor):
    done = make(interpreter("other", f"sys.version, sys.version_info = 'other', (3, {minor}, 0)"))
    assert done.returncode and f"needs Python 3.11 to 3.13, not 3.{minor}" in done.stderr
    assert Path(".venv/bin/python").exists()


def test_only_another_python_makes_the_environment_anew():
    same, other = interpreter("same"), interpreter("other", "sys.version = 'other'")
    assert "venv  .venv" in make("-n", same).stdout
    assert "venv --clear .venv" in make("-n", other).stdout
    Path(".venv/installed").touch()
    assert "venv --clear .venv" in make("-n", other).stdout
    assert "is up to date" in make("-n").stdout
