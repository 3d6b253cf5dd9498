"""The end of a multirun: one table, its CSV, a plot against bytes, and TensorBoard's hparams."""

import csv
import io
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from recall.display import say, show_table
from recall.evaluation.comparison import BASELINE
from recall.provenance.documents import Document, read_document
from recall.provenance.durable import write_bytes
from recall.reports.tables import points, tally

CSV, PLOT = "sweep.csv", "sweep.png"
_FORMULA = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet would run a cell that starts so


class SweepJob(NamedTuple):
    out: Path
    overrides: list[str]
    status: int


def _varied(jobs: list[SweepJob]) -> list[dict[str, str]]:
    given = [{key.lstrip("+"): value for key, _, value in (x.partition("=") for x in job.overrides)} for job in jobs]
    keys = [key for key in given[0] if len({each.get(key) for each in given}) > 1]
    return [{key: each[key] for key in keys} for each in given]


def _rows(job: SweepJob) -> list[Document]:
    if job.status:
        return [{"arm": "failed"}]
    report, rows = read_document(job.out / "report.json", "report"), []
    for name, arm in report.get("arms", {}).items():
        pair = report["comparisons"].get(f"{name}_vs_{BASELINE}")
        row = {"arm": name, **{key: x for key, x in arm.items() if key.endswith("_bytes") or key == "perplexity"}}
        row |= arm["recall"] | {"removed": arm["removed"]["correct"]}
        if pair is not None:
            row |= {"difference": pair["difference"], "low": pair["interval"][0], "high": pair["interval"][1]}
        rows.append(row)
    return rows


def _label(settings: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def summarize(jobs: list[SweepJob]) -> None:
    """Of the jobs that have arms, and of any that failed beside them."""
    results = [(job, settings, _rows(job)) for job, settings in zip(jobs, jobs and _varied(jobs), strict=True)]
    if not any(rows and not job.status for job, _, rows in results):
        return
    from recall.reports import plots  # imports matplotlib

    root, flat, shown, baselines = jobs[0].out.parent, [], [], []
    series: dict[str, list[Document]] = defaultdict(list)
    for job, settings, rows in results:
        if rows and not job.status:
            _write_hparams(job.out, settings, rows)
        for row in rows:
            flat.append({"job": job.out.name, **settings, **row})
            if row["arm"] == BASELINE and row in baselines:
                continue
            baselines += [row] if row["arm"] == BASELINE else []
            shown.append([f"{job.out.name}: {_label(settings)}", row["arm"], *_figures(row)])
            if not job.status:
                unseeded = {key: x for key, x in settings.items() if key != "seed" and x != row["arm"]}
                series[BASELINE if row["arm"] == BASELINE else f"{row['arm']} {_label(unseeded)}".strip()].append(row)
    write_bytes(root / CSV, _csv(flat))
    with plots.styled():
        write_bytes(root / PLOT, plots.rendered(plots.sweep_figure(series), "png"))
    show_table("Sweep", ["job", "arm", "a sequence", "perplexity", "recall", f"points against {BASELINE}"], shown)
    say(f"Comparison: {root / CSV} and {root / PLOT}; tensorboard --logdir {root} has the hparams view.")


def _figures(row: Document) -> list[str]:
    if "count" not in row:
        return ["-"] * 4
    against = points(row | {"interval": (row["low"], row["high"])}) if "low" in row else "-"
    return [f"{row['sequence_bytes']:,}", f"{row['perplexity']:.3f}", tally(row), against]


def _csv(rows: list[Document]) -> bytes:
    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA) else cell

    text, columns = io.StringIO(), list(dict.fromkeys(key for row in rows for key in row))
    csv.writer(text).writerows([map(inert, columns), *([inert(row.get(key)) for key in columns] for row in rows)])
    return text.getvalue().encode(errors="backslashreplace")


def _write_hparams(out: Path, settings: dict[str, str], rows: list[Document]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    metrics = {}
    for row in rows:
        figures = {
            "recall": row["correct"] / row["count"],
            "perplexity": row["perplexity"],
            "bytes": row["sequence_bytes"],
        }
        metrics |= {f"{name}/{row['arm']}": value for name, value in figures.items()}
    scalars = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()])
    buffer, hparams = io.BytesIO(), {key: _number(value) for key, value in settings.items()}
    for summary in (hparams_pb(hparams or {"job": out.name}, trial_id=out.name), scalars):
        RecordWriter(buffer).write(Event(summary=summary).SerializeToString())
    # A run of its own: a stage's events tell TensorBoard to forget what stands beside them.
    write_bytes(out / "hparams" / "events.out.tfevents.0.sweep", buffer.getvalue())


def _number(text: str) -> float | str:
    """TensorBoard can sort and filter numbers."""
    try:
        return float(text)
    except ValueError:
        return text
