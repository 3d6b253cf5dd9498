"""The points of a frontier as a table, and its choice as a sentence."""

from recall.evaluation.comparison import BASELINE
from recall.provenance.documents import Document
from recall.reports.tables import Table, points, shown, tally

_BUDGET = "best_"


def budget_name(bits: float) -> str:
    return f"{_BUDGET}{bits:g}".replace(".", "p")  # a dot would split the name of a figure


def is_budget(name: str) -> bool:
    return name.startswith(_BUDGET)


def points_table(found: Document, choice: str, confidence: float, score: str = "recall") -> Table:
    def row(name: str, x: Document) -> list[str]:
        change, kl = x["perplexity_change"], x.get("long_kl")
        perplexity = "{:+.2f} [{:+.2f}, {:+.2f}]".format(
            *(100 * v for v in (change["difference"], *change["interval"]))
        )
        long = (
            "overflows"
            if x["overflows"]
            else "{:.2g} [{:.2g}, {:.2g}]".format(kl["mean"], *kl["interval"])
            if kl
            else "-"
        )
        figures = [f"{x['bits']:.2f}", tally(x["recall"]), points(x["recall_change"]), perplexity, long]
        return [name + " *" * (name == choice), *figures, shown(x["payback_batch"] or None)]

    title = f"Formats on dev, against {BASELINE}, with {confidence:.0%} intervals; * is chosen"
    columns = ["format", "bits", score, f"{score}, points", "perplexity, %", "long-text KL", "tables paid by batch"]
    return Table(title, columns, [row(*item) for item in sorted(found.items(), key=lambda item: -item[1]["bits"])])


def choice_sentence(report: Document) -> str:
    summary, settings = report["summary"], report["settings"]
    tolerance, split = f"{100 * settings['frontier']['tolerance']:g}%", settings["evaluation"]["split"]
    chosen = (
        f"The fewest bits within {tolerance} of the exact score on dev are {summary['bits']:.2f} ({summary['choice']})"
    )
    if not is_budget(summary["choice"]):
        chosen += ", since no smaller budget of frontier.bits was within it"
    if split == "dev":
        return f"{chosen}; that is in export/, and has not been confirmed."
    held = "stayed within the tolerance" if summary["confirmed"] else "did not stay within the tolerance"
    return f"{chosen}; that is in export/, and on {split} it {held}."
