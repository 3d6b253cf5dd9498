import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT, execute_notebook, report


def test_reading_a_run(finished, monkeypatch):
    monkeypatch.setenv("RUN", str(finished))
    names, figures = execute_notebook("read_a_run")
    assert list(names["shares"].columns) == list(report(finished)["arms"])
    assert (len(names["losses"]), figures) == (14, 2)


def test_the_tour(tiny_arguments, base_folder, recall_cli, monkeypatch, tmp_path):
    """Of its two commands, the audit gets a new interpreter as it does for a user, and the training runs here."""
    in_new_interpreter = subprocess.run

    def run(command, **options):
        if "+experiment=resurface_best" not in command:
            return in_new_interpreter(command, **options)
        return subprocess.CompletedProcess(command, *recall_cli(*command[3:])[:3])

    monkeypatch.setattr(subprocess, "run", run)
    best = tiny_arguments("+experiment=resurface_best", "calibration.cases=2")
    given = [x for x in best if not x.startswith(("+experiment", "model.source"))]
    monkeypatch.setenv("BASE", str(base_folder))
    monkeypatch.setenv("OVERRIDES", shlex.join(given))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    names, _ = execute_notebook("tour")
    assert list(names["models"]) == ["s16", "quantized", "resurface_best"]
    assert names["identical"]
    assert "Audit passed" in names["audit"]


def test_jupyter_opens_the_newest_run_whatever_its_name(finished, tmp_path):
    shutil.copytree(finished, tmp_path / "runs/a")
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    command = [Path(sys.executable).with_name("jupyter-execute"), "--inplace", "notebooks/read_a_run.ipynb"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "image/png" in (tmp_path / "notebooks/read_a_run.ipynb").read_text()
