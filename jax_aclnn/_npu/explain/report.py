"""What `explain` returns. It prints ranked by estimated time: where does the step go?"""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jax_aclnn._npu.explain.records import (
    AI_CPU_MARK,
    PlannedCollective,
    PlannedLaunch,
    PlannedTransfer,
    Step,
    Wait,
)
from jax_aclnn._npu.ir.graph import Missed
from jax_aclnn._table import table

Row = tuple[str, list[PlannedLaunch]]

_MOST_ROWS = 8
# A layer is listed if it takes this share of the time. More siblings than this share one row.
_LEAST_SHARE, _MOST_SIBLINGS = 0.03, 3
# JAX's own names in a name stack.
_TRANSFORMATION = re.compile(r"\b(?:jvp|transpose|vmap|pmap)\(([^()]*)\)")
_PLUMBING = re.compile(
    r"p?jit\(.*\)|while|body|cond|branch_\d+_fun|\w*_call|eval_jaxpr|checkpoint|remat\w*|shard_map|"
    r".*->.*|"
)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. Each list has a loop's body, and each branch, once.

    For a sharded program, everything is for one device, and the same on each.

    Attributes:
        name: The program's name.
        launches: In the order in which they run.
        host_operations: The operations that have no kernel, and so run on the CPU.
        synchronisations: Those, Python callbacks, and each read of a value that decides a loop or
            a branch.
        peak_bytes: The most that arguments, constants, temporaries and results hold at once, with
            the gaps in the arena. The kernels' workspaces, a replay's fixed slots and the
            allocator's rounding are not known until it runs. Nor are HCCL's buffers.
        collectives: In the order in which they run.
        devices: How many the program runs on.
        missed: Each attention or product that stayed off its kernel, with a `source` and a
            `reason`.
        notes: What may make the figures differ from a real run's.
        transfers: The copies to and from pinned host memory, in the order in which they start.
        peak_host_bytes: What it holds there. `peak_bytes` leaves that out.
    """

    name: str
    launches: list[PlannedLaunch]
    host_operations: list[Wait]
    synchronisations: list[Wait]
    peak_bytes: int
    collectives: list[PlannedCollective]
    devices: int
    missed: list[Missed]
    notes: list[str]
    transfers: list[PlannedTransfer]
    peak_host_bytes: int

    @property
    def device_bytes(self) -> int:
        """What all launches read and write, with their repeats."""
        return sum(each.repeats * each.device_bytes for each in self.launches)

    @property
    def flops(self) -> dict[str, int]:
        """The matrix unit's work, with repeats, by the name of the factors' dtype."""
        totals: collections.Counter[str] = collections.Counter()
        for launch in self.launches:
            totals.update({name: launch.repeats * count for name, count in launch.flops.items()})
        return dict(totals)

    @property
    def estimated_seconds(self) -> float:
        """The sum of the launches' rooflines, from assumed rates. It is not an NPU's speed."""
        return _seconds(self.launches)

    @property
    def overlapped_share(self) -> float:
        """The share of the collectives' bytes that have matrix work between start and wait."""
        return _overlapped_share(self.collectives)

    def __repr__(self) -> str:
        return _summarise(self)


def _layers_of(scope: str) -> tuple[str, ...]:
    """The names that the model gave, which are the same in the forward and the backward pass."""
    while (plain := _TRANSFORMATION.sub(r"\1", scope)) != scope:
        scope = plain
    return tuple(name for name in scope.split("/") if not _PLUMBING.fullmatch(name))


def _summarise(report: Report) -> str:
    launches, where = report.launches, f"each of {report.devices} npu devices"
    totals = [
        ("launches", f"{_count(launches):,}"),
        ("of them on the AI CPU", f"{_count(each for each in launches if each.on_ai_cpu):,}"),
        ("host operations", f"{_count(report.host_operations):,}"),
        ("synchronisations", f"{_count(report.synchronisations):,}"),
        ("bytes read and written", _scaled(report.device_bytes, "B")),
        *((f"matrix work in {name}", _scaled(n, "FLOP")) for name, n in report.flops.items()),
        ("peak bytes", f"{report.peak_bytes:,} ({report.peak_bytes / 2**30:.2f} GiB)"),
        *_host_memory(report),
        ("roofline", f"{_duration(report.estimated_seconds)}, from assumed rates, not measured"),
    ]
    parts = [
        table(totals, "  "),
        _costs(report, "layer", _layer_rows(launches, report.estimated_seconds)),
        _costs(report, "kernel", _ranked(launches, _kernel_of)),
        _costs(report, "line", _ranked(launches, lambda each: _short(each.source))),
        _listing("waits for", report.synchronisations, lambda each: each.name),
        _listing("missed its kernel", report.missed, lambda each: f"{each.name}: {each.reason}"),
        _collectives(report.collectives),
    ]
    heading = f"{report.name} on {'npu' if report.devices == 1 else where}\n"
    notes = "".join(f"Note: {note}\n" for note in report.notes)
    return notes + heading + "\n\n".join(filter(None, parts))


def _host_memory(report: Report) -> Iterator[tuple[str, str]]:
    if pinned := report.peak_host_bytes:
        yield "peak bytes of the host", f"{pinned:,} ({pinned / 2**30:.2f} GiB)"
    for name in dict.fromkeys(each.name for each in report.transfers):
        copies = [each for each in report.transfers if each.name == name]
        nbytes = _scaled(sum(each.repeats * each.nbytes for each in copies), "B")
        yield f"bytes {name}", f"{nbytes}, {_overlapped_share(copies):.0%} overlapped"


def _count(items: Iterable[Step]) -> int:
    return sum(each.repeats for each in items)


def _seconds(launches: Iterable[PlannedLaunch]) -> float:
    return sum(each.repeats * each.estimated_seconds for each in launches)


def _overlapped_share(calls: Sequence[PlannedCollective | PlannedTransfer]) -> float:
    total = sum(each.repeats * each.nbytes for each in calls)
    return sum(each.repeats * each.nbytes for each in calls if each.overlapped_flops) / (total or 1)


def _scaled(number: float, unit: str) -> str:
    power = min(len(f"{number:.0f}") - 1, 17) // 3
    return f"{number / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def _short(source: str) -> str:
    """A library's file from its package on, and any other from the current folder."""
    return source.rpartition("site-packages/")[2].removeprefix(f"{Path.cwd()}/")


def _kernel_of(launch: PlannedLaunch) -> str:
    name = "generated kernels" if launch.ir else launch.kernel
    return name + AI_CPU_MARK * launch.on_ai_cpu


def _groups(launches: Iterable[PlannedLaunch], key: Callable[[PlannedLaunch], str]) -> list[Row]:
    """The dearest first."""
    groups = collections.defaultdict(list)
    for launch in launches:
        groups[key(launch)].append(launch)
    return sorted(groups.items(), key=lambda group: -_seconds(group[1]))


def _ranked(launches: Sequence[PlannedLaunch], key: Callable[[PlannedLaunch], str]) -> list[Row]:
    groups = _groups(launches, key)
    if len(rest := groups[_MOST_ROWS - 1 :]) > 1:
        groups[_MOST_ROWS - 1 :] = [(f"{len(rest)} more", [x for _, each in rest for x in each])]
    return groups


def _layer_rows(launches: Sequence[PlannedLaunch], total: float) -> list[Row]:
    paths = {scope: _layers_of(scope) for scope in {each.scope for each in launches}}

    def rows(members: Sequence[PlannedLaunch], depth: int, indent: str) -> Iterator[Row]:
        def name_of(launch: PlannedLaunch) -> str:
            return "".join(paths[launch.scope][depth : depth + 1])

        stems = {name: re.sub(r"\d+$", "*", name) for name in set(map(name_of, members))}
        siblings = collections.Counter(stems.values())
        shown = {
            name: stem if siblings[stem] > _MOST_SIBLINGS else name for name, stem in stems.items()
        }
        groups = _groups(members, lambda launch: shown[name_of(launch)])
        for name, group in groups:
            has_a_row = name or (len(groups) > 1 and not depth)
            if name and len(groups) == 1 and depth:
                yield from rows(group, depth + 1, indent)
            elif has_a_row and _seconds(group) >= _LEAST_SHARE * total:
                yield indent + (name or "(in no layer)"), group
                yield from rows(group, depth + 1, indent + "  ") if name else ()

    return list(rows(launches, 0, ""))


def _costs(report: Report, heading: str, groups: Sequence[Row]) -> str:
    total = report.estimated_seconds or 1
    rows = [
        (
            name or "unknown",
            f"{_seconds(launches) / total:.0%}",
            f"{_count(launches):,}",
            _scaled(sum(each.repeats * each.device_bytes for each in launches), "B"),
            _scaled(sum(each.repeats * sum(each.flops.values()) for each in launches), "FLOP"),
        )
        for name, launches in groups
    ]
    headings = heading, "time", "launches", "bytes", "matrix work"
    return table([headings, *rows], "  ") if rows else ""


def _listing(heading: str, items: Iterable[Any], name_of: Callable[[Any], str]) -> str:
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for each in items:
        counts[name_of(each), _short(each.source)] += getattr(each, "repeats", 1)
    rows = [(name, f"{n:,}", source) for (name, source), n in counts.most_common(_MOST_ROWS)]
    if len(counts) > len(rows):
        rows.append((f"{len(counts) - len(rows)} more", "", ""))
    return table([(heading, "count", "from"), *rows], "  ") if rows else ""


def _collectives(collectives: Iterable[PlannedCollective]) -> str:
    kinds = collections.defaultdict(list)
    for each in collectives:
        kinds[each.name, max(map(len, each.groups), default=1)].append(each)
    rows = [
        (
            name,
            str(size),
            f"{_count(calls):,}",
            f"{sum(x.repeats * x.nbytes for x in calls):,}",
            f"{_overlapped_share(calls):.0%}",
            _scaled(
                sum(x.repeats * x.overlapped_flops for x in calls) / (_count(calls) or 1), "FLOP"
            ),
        )
        for (name, size), calls in kinds.items()
    ]
    headings = "collective", "group size", "count", "bytes", "overlapped", "mean work beside"
    return table([headings, *rows], "  ") if rows else ""
