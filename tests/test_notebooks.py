import json

import matplotlib
import matplotlib.pyplot as plt

from tests.helpers import ROOT, report


def test_reading_a_run(finished, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.setenv("RUN", str(finished))
    names = {}
    for cell in json.loads((ROOT / "notebooks/read_a_run.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert list(names["shares"].columns) == list(report(finished)["arms"])
    assert (len(names["losses"]), len(plt.get_fignums())) == (14, 2)
    plt.close("all")
