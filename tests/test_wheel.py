"""The built package, installed away from the checkout, runs the main job on the bundled base."""

import os
import subprocess
import sys
import zipfile

from tests.helpers import ROOT, report


def call(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_wheel_runs_the_main_job(tmp_path, recall_cli):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    assert "<3.14" in metadata  # where Hydra does not start
    assert "Private :: Do Not Upload" in metadata  # the name on PyPI is not ours
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"recall"}
    shipped = [*ROOT.glob("conf/**/*.yaml"), *ROOT.glob("callbacks/*.py")]
    assert {f"recall/{path.relative_to(ROOT).as_posix()}" for path in shipped} < names

    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    site = str(tmp_path / "site")
    assert call(sys.executable, "-c", "import recall; print(recall.__file__)", PYTHONPATH=site).stdout.startswith(site)
    done = call("site/bin/recall", "+experiment=resurface_more", "size=quick", "out=out", PYTHONPATH=site)
    assert done.stderr == ""
    found = report(tmp_path / "out")
    assert list(found["arms"]) == ["s16", "quantized", "resurface", "resurface_more"]
    assert found["arms"]["s16"]["recall"]["correct"] >= 4
    assert found["binding"]["training.rate_multiplier"] == found["settings"]["model"]["tuned"]["rate_multiplier"]
    assert found["binding"]["data.prose.count"] == 448
    recall_cli("+experiment=audit", "run=out").ok()
