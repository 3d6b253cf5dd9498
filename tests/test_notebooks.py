import shlex

from tests.helpers import execute_notebook, report


def test_reading_a_run(finished, monkeypatch):
    monkeypatch.setenv("RUN", str(finished))
    names, figures = execute_notebook("read_a_run")
    assert list(names["shares"].columns) == list(report(finished)["arms"])
    assert (len(names["losses"]), figures) == (14, 2)


def test_the_tour(tiny_arguments, base_folder, monkeypatch, tmp_path):
    given = [x for x in tiny_arguments("calibration.cases=2") if not x.startswith(("+experiment", "model.source"))]
    monkeypatch.setenv("BASE", str(base_folder))
    monkeypatch.setenv("OVERRIDES", shlex.join(given))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    names, _ = execute_notebook("tour")
    assert list(names["models"]) == ["s16", "quantized", "resurface_best"]
    assert names["identical"]
    assert "Audit passed" in names["audit"]
