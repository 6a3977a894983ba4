"""One dot for each case and peer, at the size nearest to the targets'."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.cases import CASES, MODES, TARGET_SIZE
from benchmarks.measure import BASELINE, Row

_STYLES = {
    "jax": ("plain JAX", "o", "#0072B2"),
    "torch": ("PyTorch eager", "s", "#E69F00"),
    "compile": ("torch.compile", "^", "#CC79A7"),
    "memory": ("memory limit", "|", "#444444"),
    BASELINE: ("the other checkout", "x", "#009E73"),
}
_TICKS = (1 / 16, 1 / 4, 1, 4, 16)


def save(rows: Sequence[Row], title: str, path: Path) -> None:
    rows = [row for row in rows if row["mode"] in MODES]
    size = min((row["size"] for row in rows), key=lambda size: abs(size - TARGET_SIZE))
    rows = [row for row in rows if row["size"] == size]
    names = [name for name in CASES if any(row["case"] == name for row in rows)]
    panels = list(dict.fromkeys((row["dtype"], row["mode"]) for row in rows))

    figure = Figure((2.5 + 2.6 * len(panels), 2 + 0.17 * len(names)), layout="constrained")
    panes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for pane, (dtype, mode) in zip(panes, panels, strict=True):
        shown = [row for row in rows if (row["dtype"], row["mode"]) == (dtype, mode)]
        for peer, (label, marker, colour) in _STYLES.items():
            ratios = {row["case"]: row["ratio"][peer] for row in shown if peer in row["ratio"]}
            if not ratios:
                continue
            heights = list(map(names.index, ratios))
            low, median, high = (
                [ratio[key] for ratio in ratios.values()] for key in ("low", "median", "high")
            )
            pane.hlines(heights, low, high, colour, linewidth=0.8)
            pane.scatter(median, heights, s=18, color=colour, marker=marker, label=label, zorder=3)
        pane.axvline(1, color="black", linewidth=0.8)
        pane.set_xscale("log")
        pane.set_xticks(_TICKS, [str(Fraction(tick)) for tick in _TICKS])
        pane.minorticks_off()
        pane.grid(color="0.92")
        pane.set_title(f"{dtype}, {mode}", fontsize=10)
    panes[0].set_yticks(range(len(names)), names, fontsize=8)
    panes[0].set_ylim(len(names), -1)
    figure.legend(*panes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(
        f"Each peer's time over jax_aclnn's: right of 1, jax_aclnn is faster\n"
        f"{size:,} elements, {title}",
        fontsize=10,
    )
    figure.savefig(path, dpi=100)
