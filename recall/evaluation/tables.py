"""A report's results as tables in the terminal."""

from recall.display import say, show_table
from recall.evaluation.comparison import BASELINE, QUANTIZED
from recall.provenance.documents import Document


def _verdict(gate: Document | None) -> str:
    if gate is None or gate["passed"]:
        return "-" if gate is None else "passed"
    failed = [name for name, key in (("recall", "recall_rose"), ("perplexity", "perplexity_held")) if not gate[key]]
    return f"failed: {', '.join(failed)}"


def show_results(report: Document) -> None:
    settings = report["settings"]
    tiers = [f"{key}={size}" for key in ("int8", "int4", "dropped") if (size := settings["state"][key])]
    state = f" (quantized: {' '.join(tiers) or settings['state']['name']})" if QUANTIZED in report["arms"] else ""
    show_table(
        f"Arms on the {settings['evaluation']['split']} split{state}",
        ("arm", "cache bytes", "perplexity", "recall", "removed"),
        [
            (
                name,
                f"{arm['cache_bytes']:,}",
                f"{arm['perplexity']:.3f}",
                "{correct}/{count} ({:.1%})".format(arm["recall"]["correct"] / arm["recall"]["count"], **arm["recall"]),
                "{correct}/{count}".format(**arm["removed"]),
            )
            for name, arm in report["arms"].items()
        ],
    )
    show_table(
        f"Paired differences, with {settings['evaluation']['statistics']['confidence']:.0%} intervals",
        ("comparison", "recall, points", "perplexity", "gate"),
        [
            (
                f"{pair['candidate']} vs {pair['reference']}",
                "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * x for x in (pair["difference"], *pair["interval"]))),
                f"{pair['perplexity_ratio'] - 1:+.2%}",
                _verdict(report["gates"].get(name)),
            )
            for name, pair in report["comparisons"].items()
            if pair["reference"] != BASELINE or pair["candidate"] == QUANTIZED
        ],
    )
    for name, check in report["checks"].items():
        if check.get("decode_equal") is False:
            say(
                f"{name}: on this platform, decoding token by token differs from the training forward "
                f"by up to {check['decode_max_difference']:.3g} in a logit. Prefill is equal."
            )
