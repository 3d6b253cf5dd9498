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
from recall.reports.tables import points, shown, tally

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


def _rows(report: Document | None) -> list[Document]:
    if report is None:
        return [{"arm": "failed"}]
    rows = []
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
    """Of the jobs that have arms or a summary, and of any that failed beside them."""
    reports = [None if job.status else read_document(job.out / "report.json", "report") for job in jobs]
    if not any(report and {"arms", "summary"} & report.keys() for report in reports):
        return
    root, flat, arms, summaries = jobs[0].out.parent, [], [], {}
    for job, settings, report in zip(jobs, _varied(jobs), reports, strict=True):
        rows, summary = _rows(report), (report or {}).get("summary", {})
        if report is not None:
            _write_hparams(job.out, settings, rows, summary)
        flat += [{"job": job.out.name, **settings, **row, **summary} for row in rows or [{}]]
        arms += [(f"{job.out.name}: {_label(settings)}", settings, row) for row in rows]
        summaries[f"{job.out.name}: {_label(settings)}"] = summary
    write_bytes(root / CSV, _csv(flat))
    names = dict.fromkeys(name for summary in summaries.values() for name in summary)
    figures = [[name.replace("_", " "), *(shown(each.get(name)) for each in summaries.values())] for name in names]
    show_table("Summaries", ["figure", *summaries], figures)
    plotted = _compare_arms(root, arms)
    say(f"Comparison: {root / CSV}{f' and {root / PLOT}' * plotted}; tensorboard --logdir {root} has the hparams view.")


def _compare_arms(root: Path, arms: list[tuple[str, dict[str, str], Document]]) -> bool:
    """A baseline that repeats is shown once. Returns whether there was anything to plot."""
    lines, baselines = [], []
    series: dict[str, list[Document]] = defaultdict(list)
    for label, settings, row in arms:
        if row["arm"] == BASELINE and row in baselines:
            continue
        baselines += [row] if row["arm"] == BASELINE else []
        lines.append([label, row["arm"], *_figures(row)])
        if "count" in row:
            unseeded = {key: x for key, x in settings.items() if key != "seed" and x != row["arm"]}
            series[BASELINE if row["arm"] == BASELINE else f"{row['arm']} {_label(unseeded)}".strip()].append(row)
    show_table("Sweep", ["job", "arm", "a sequence", "perplexity", "recall", f"points against {BASELINE}"], lines)
    if series:
        from recall.reports import plots  # imports matplotlib

        with plots.styled():
            write_bytes(root / PLOT, plots.rendered(plots.sweep_figure(series), "png"))
    return bool(series)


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


def _write_hparams(out: Path, settings: dict[str, str], rows: list[Document], summary: Document) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    metrics = {f"summary/{name}": float(x) for name, x in summary.items() if isinstance(x, int | float)}
    for row in rows:
        figures = {
            "recall": row["correct"] / row["count"],
            "perplexity": row["perplexity"],
            "bytes": row["sequence_bytes"],
        }
        metrics |= {f"{name}/{row['arm']}": value for name, value in figures.items()}
    scalars = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()])
    buffer, hparams = io.BytesIO(), {key: _number(value) for key, value in settings.items()}
    for each in (hparams_pb(hparams or {"job": out.name}, trial_id=out.name), scalars):
        RecordWriter(buffer).write(Event(summary=each).SerializeToString())
    # A run of its own: a stage's events tell TensorBoard to forget what stands beside them.
    write_bytes(out / "hparams" / "events.out.tfevents.0.sweep", buffer.getvalue())


def _number(text: str) -> float | str:
    """TensorBoard can sort and filter numbers."""
    try:
        return float(text)
    except ValueError:
        return text
