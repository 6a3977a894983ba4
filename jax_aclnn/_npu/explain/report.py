"""What `explain` returns, and how it prints."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jax_aclnn._table import table
from jax_aclnn._trace import TensorInfo, format_tensors

_MOST_ROWS = 12
_AI_CPU_MARK = " on the AI CPU"


@dataclasses.dataclass(frozen=True)
class PlannedLaunch:
    """A launch of a kernel, or a call of an FFI handler.

    Attributes:
        kernel: Its name, such as `"aclnnMm"`.
        arguments: By the names of its C parameters. A tensor has a `dtype` and a `shape`.
        source: The user's line, such as `"train.py:12"`, or `"In[3]:12"` in a notebook.
        in_loop: Whether it runs once for each step of a loop.
        on_ai_cpu: Whether the chip would run it, or its last step, on the slow AI CPU.
        device_bytes: What it reads and writes. A strided view counts thrice, as CANN copies it.
    """

    kernel: str
    arguments: Mapping[str, Any]
    source: str
    in_loop: bool
    on_ai_cpu: bool = False
    device_bytes: int = 0

    def __str__(self) -> str:
        arguments = ", ".join(map(_format, self.arguments, self.arguments.values()))
        return f"{self.kernel}({arguments}){_AI_CPU_MARK * self.on_ai_cpu}"


@dataclasses.dataclass(frozen=True)
class PlannedCollective:
    """A call of HCCL.

    Attributes:
        name: Such as `"HcclAllReduce"`.
        nbytes: The size of the larger of its two buffers, on each device.
        groups: The devices that take part together, by their positions in the mesh.
        source: The user's line.
        in_loop: Whether it runs once for each step of a loop.
    """

    name: str
    nbytes: int
    groups: tuple[tuple[int, ...], ...]
    source: str
    in_loop: bool


@dataclasses.dataclass(frozen=True)
class Wait:
    """Where the host waits for the device: a host operation, `"callback"` or `"predicate"`."""

    name: str
    source: str
    in_loop: bool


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
    """

    name: str
    launches: list[PlannedLaunch]
    host_operations: list[Wait]
    synchronisations: list[Wait]
    peak_bytes: int
    collectives: list[PlannedCollective] = dataclasses.field(default_factory=list)
    devices: int = 1

    def __repr__(self) -> str:
        totals = [
            ("launches", f"{len(self.launches):,}"),
            ("of them on the AI CPU", f"{sum(each.on_ai_cpu for each in self.launches):,}"),
            ("host operations", f"{len(self.host_operations):,}"),
            ("synchronisations", f"{len(self.synchronisations):,}"),
            ("bytes read and written", f"{sum(each.device_bytes for each in self.launches):,}"),
            ("peak bytes", f"{self.peak_bytes:,}"),
        ]
        launches = (
            (each.kernel + _AI_CPU_MARK * each.on_ai_cpu, each.source) for each in self.launches
        )
        waits = ((each.name, each.source) for each in self.synchronisations)
        tables = [table(totals, "  "), _by_name("kernel", launches), _by_name("waits for", waits)]
        tables.append(_collectives_table(self.collectives))
        where = "npu" if self.devices == 1 else f"each of {self.devices} npu devices"
        return f"{self.name} on {where}\n" + "\n\n".join(filter(None, tables))


def _collectives_table(collectives: Iterable[PlannedCollective]) -> str:
    sizes: dict[tuple[str, int], list[int]] = collections.defaultdict(list)
    for each in collectives:
        sizes[each.name, max(map(len, each.groups), default=1)].append(each.nbytes)
    rows = [(name, str(n), f"{len(each):,}", f"{sum(each):,}") for (name, n), each in sizes.items()]
    return table([("collective", "group size", "count", "bytes"), *rows], "  ") if rows else ""


def _by_name(heading: str, items: Iterable[tuple[str, str]]) -> str:
    sources: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, source in items:
        sources[name][source] += 1
    ranked = sorted(sources.items(), key=lambda item: -item[1].total())
    rows = [(name, f"{each.total():,}", each.most_common(1)[0][0]) for name, each in ranked]
    if rest := ranked[_MOST_ROWS:]:
        rows[_MOST_ROWS:] = [(f"{len(rest)} more", f"{sum(s.total() for _, s in rest):,}", "")]
    return table([(heading, "count", "mostly from"), *rows], "  ") if rows else ""


def _format(name: str, value: Any) -> str:
    if isinstance(value, TensorInfo):
        return str(value)
    if isinstance(value, tuple) and value and isinstance(value[0], TensorInfo):
        return format_tensors(value)
    return f"{name}={value}"
