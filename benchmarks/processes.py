"""Repeat a run in fresh processes, which differ in where their memory and threads end up."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Row
from benchmarks.timing import Summary


def repeated(argv: Sequence[str], count: int) -> list[Row]:
    """The rows of ``count`` runs. A ratio's ``low`` and ``high`` are the extremes among them."""
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    runs = []
    for _ in range(count):
        with tempfile.NamedTemporaryFile() as results:
            options = ["--processes", "1", "--no-plot", "--json", results.name]
            subprocess.run(
                [sys.executable, "-m", "benchmarks", *argv, *options],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
                check=True,
            )
            runs.append(json.load(results)["rows"])
    return list(map(merged, zip(*runs, strict=True)))


def merged(rows: Sequence[Row]) -> Row:
    def spread(kind: str, name: str) -> Summary:
        medians = [row[kind][name]["median"] for row in rows]
        return {"low": min(medians), "median": statistics.median(medians), "high": max(medians)}

    spreads = {
        kind: {name: spread(kind, name) for name in rows[0][kind]} for kind in ("seconds", "ratio")
    }
    return rows[0] | spreads | {"page_faults": max(row["page_faults"] for row in rows)}
