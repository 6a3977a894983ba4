"""The table, and the summary that sets the results against the targets."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.cases import CASES, MODES, TARGET_SIZE
from benchmarks.measure import BASELINE, PEERS, Row

_COLUMNS = (*PEERS, BASELINE)
LEAST_RATIO = 0.9  # against the faster of plain JAX and PyTorch eager


def header(processes: int) -> str:
    spread = "interquartile range" if processes == 1 else f"range over {processes} processes"
    peers = "".join(f"{peer:>16}" for peer in _COLUMNS)
    return (
        f"Median ± half the {spread}. A peer's column is its time over ours.\n"
        f"{'case':33}{'mode':9}{'dtype':9}{'size':>9}{'ours, µs':>18}{peers}"
    )


def line(row: Row) -> str:
    def cell(summary: dict[str, float], scale: float = 1, digits: int = 2) -> str:
        spread = (summary["high"] - summary["low"]) / 2 / summary["median"]
        return f"{summary['median'] * scale:.{digits}f} ±{spread:4.0%}"

    ratios = "".join(f"{cell(row['ratio'][p]) if p in row['ratio'] else '-':>16}" for p in _COLUMNS)
    ours = cell(row["seconds"]["ours"], 1e6, 1)
    return f"{row['case']:33}{row['mode']:9}{row['dtype']:9}{row['size']:9}{ours:>18}{ratios}"


def geometric_mean(rows: Sequence[Row], peer: str) -> float:
    """Each operator counts once, however many variants it has."""
    ratios: dict[str, list[float]] = {}
    for row in (row for row in rows if peer in row["ratio"]):
        ratios.setdefault(CASES[row["case"]].operator, []).append(row["ratio"][peer]["median"])
    return statistics.geometric_mean(map(statistics.geometric_mean, ratios.values()))


def _means(rows: Sequence[Row]) -> Iterator[str]:
    groups: dict[tuple[int, str, str], list[Row]] = {}
    for row in rows:
        case = CASES[row["case"]]
        if case.modes == MODES and not case.only_size:
            groups.setdefault((row["size"], row["dtype"], row["mode"]), []).append(row)
    for (size, dtype, mode), group in sorted(groups.items()):
        peers = dict.fromkeys(peer for row in group for peer in row["ratio"])
        means = (f"{peer} {geometric_mean(group, peer):.2f}" for peer in peers)
        yield f"geometric mean, {size} {dtype} {mode}: {', '.join(means)}"


def _losses(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        ratios = {peer: row["ratio"][peer] for peer in ("jax", "torch") if peer in row["ratio"]}
        if row["size"] == TARGET_SIZE and ratios:
            peer, ratio = min(ratios.items(), key=lambda item: item[1]["median"])
            if ratio["median"] < LEAST_RATIO:
                figures = "{median:.2f} ({low:.2f} to {high:.2f})".format(**ratio)
                yield f"slower than {peer}: {row['case']} {row['dtype']} {row['mode']}, {figures}"


def _noise(rows: Sequence[Row]) -> Iterator[str]:
    spreads = sorted(r["high"] / r["low"] for row in rows for r in row["ratio"].values())
    if spreads:
        median, ninth_decile = (spreads[int(len(spreads) * share)] for share in (0.5, 0.9))
        yield f"a ratio's high over its low: median {median:.2f}, ninth decile {ninth_decile:.2f}"
    # One half-precision result of the target size is 2,048 pages. Fewer cannot move a median.
    faulty = sum(row["page_faults"] >= 2048 for row in rows)
    yield f"rows with a result's worth of page faults: {faulty} of {len(rows)}"


def _growth(rows: Sequence[Row]) -> Iterator[str]:
    seconds: dict[str, dict[int, float]] = {}
    for row in rows:
        name = f"{row['case']} {row['dtype']} {row['mode']}"
        seconds.setdefault(name, {})[row["size"]] = row["seconds"]["ours"]["median"]
    sizes = sorted({row["size"] for row in rows if row["size"] >= TARGET_SIZE})[-2:]
    if len(sizes) == 2:
        small, large = sizes
        growth = {name: t[large] / t[small] for name, t in seconds.items() if t.keys() >= {*sizes}}
        worst = max(growth, key=growth.__getitem__)
        median = statistics.median(growth.values())
        yield (
            f"{large / small:.3g} times the input takes {median:.1f} times as long in the median, "
            f"and at most {growth[worst]:.1f} ({worst})"
        )


def _compilation(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if CASES[row["case"]].only_size and "compile_seconds" in row:
            times = ", ".join(f"{name} {t:.1f} s" for name, t in row["compile_seconds"].items())
            yield f"to compile {row['case']} {row['dtype']} {row['mode']}: {times}"


def summary(rows: Sequence[Row]) -> str:
    return "\n".join(
        [*_means(rows), *_losses(rows), *_noise(rows), *_growth(rows), *_compilation(rows)]
    )
