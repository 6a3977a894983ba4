"""Check every operator's kernels, forward and backward, against the jnp lowering; and the npu
platform, with each of its assumptions about the chip. With --link, check the link between hosts."""

import argparse
import collections
import dataclasses
import fnmatch
import itertools
import json
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence

import jax

import jax_aclnn
from jax_aclnn._cli.machine import NOT_HARDWARE, Machine
from jax_aclnn._cli.outcomes import DIRECTIONS, STATUSES, TOLERANCES, DirectionCheck, Outcome
from jax_aclnn._cli.platform_checks import Finding, check_collectives, check_platform
from jax_aclnn._core.registry import FUNCTIONS
from jax_aclnn._table import table
from jax_aclnn.testing._checker import LIBRARIES

_BAR_WIDTH = 24
_PLATFORM = "platform"


def _matching(pattern: str) -> list[str]:
    operators = [*sorted(FUNCTIONS), _PLATFORM]
    if matches := fnmatch.filter(operators, pattern):
        return matches
    raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(operators)}")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operators",
        nargs="*",
        type=_matching,
        help="names or patterns, such as mse_loss, 'foreach_*' or platform (default: all)",
    )
    parser.add_argument("--backend", choices=LIBRARIES, required=True, help="what runs the kernels")
    parser.add_argument(
        "--dtype", choices=TOLERANCES, action="append", help="may be repeated (default: all)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--link",
        nargs=3,
        metavar=("HOST:PORT", "PROCESSES", "PROCESS"),
        help="check only the collectives, among the NPUs of so many processes. Start each with its "
        "own number, from 0, and with an address of process 0's host.",
    )


def _join_processes(address: str, count: str, number: str) -> None:
    is_address = re.fullmatch(r".+:\d+", address)
    if not (
        is_address and count.isdecimal() and number.isdecimal() and int(number) < int(count) > 1
    ):
        raise RuntimeError(
            "--link takes HOST:PORT, a number of processes from 2 up, and a smaller number for "
            f"this one, but got {address} {count} {number}."
        )
    # The CPUs have nothing to exchange.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address,
        int(count),
        int(number),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


def run(options: argparse.Namespace) -> int:
    chosen = set(itertools.chain(*options.operators or [_matching("*")]))
    dtypes = [dtype for dtype in TOLERANCES if dtype in (options.dtype or TOLERANCES)]
    machine, outcomes, findings = None, [], []
    try:
        if options.link and options.operators:
            raise RuntimeError("--link checks only the link, so it takes no names.")
        if options.link:
            _join_processes(*options.link)
        machine = Machine.of(options.backend)
        if options.link:
            chosen, findings = set(), list(check_collectives(machine.npu_devices()))
        machine.check()
        if operators := sorted(chosen - {_PLATFORM}):
            outcomes = list(_check_all(machine, operators, dtypes))
        if _PLATFORM in chosen:
            findings = list(check_platform(machine))
        if not any(each.status == "pass" or each.is_failure for each in outcomes + findings):
            raise RuntimeError(f"nothing was verified: {machine.soc} can run none of this.")
    except RuntimeError as error:
        _report(options, machine, outcomes, findings, str(error))
        raise
    _report(options, machine, outcomes, findings, None)
    return int(any(each.is_failure for each in outcomes + findings))


def _check_all(machine: Machine, operators: list[str], dtypes: list[str]) -> Iterator[Outcome]:
    with jax.default_device(jax.devices("cpu")[0]):
        for name in _with_progress(operators):
            checks = [DirectionCheck(FUNCTIONS[name], d, machine) for d in DIRECTIONS]
            for dtype, check in itertools.product(dtypes, checks):
                yield check.outcome(dtype, with_long_list=dtype == dtypes[0])


def _with_progress(names: Sequence[str]) -> Iterator[str]:
    def draw(done: int, name: str) -> None:
        bar = ("#" * (_BAR_WIDTH * done // len(names))).ljust(_BAR_WIDTH, ".")
        line = f"\r[{bar}] {done}/{len(names)} {name:{max(map(len, names)) + 1}}"
        print(line, end="" if name else "\n", file=sys.stderr, flush=True)

    for done, name in enumerate(names):
        draw(done, name)
        yield name
    draw(len(names), "")


def _report(
    options: argparse.Namespace,
    machine: Machine | None,
    outcomes: list[Outcome],
    findings: list[Finding],
    error: str | None,
) -> None:
    if options.json:
        report = {
            "ok": error is None and not any(each.is_failure for each in outcomes + findings),
            "error": error,
            "backend": options.backend,
            "soc": machine and machine.soc,
            "root": machine and machine.root,
            "versions": {"jax_aclnn": jax_aclnn.__version__, "jax": jax.__version__},
            "tolerances": TOLERANCES,
            "results": [dataclasses.asdict(outcome) for outcome in outcomes],
            "platform": [dataclasses.asdict(finding) for finding in findings],
        }
        print(json.dumps(report, indent=1))
    elif machine and (outcomes or findings):
        print(f"Backend {machine.backend!r} on {machine}")
        if outcomes:
            _print_table(machine, outcomes)
        if findings:
            rows = [(finding.name, finding.status, finding.detail) for finding in findings]
            print(f"\nThe npu platform\n{table(rows, '  ')}\n")
        if machine.backend == "emulator":
            print(NOT_HARDWARE)


def _print_table(machine: Machine, outcomes: list[Outcome]) -> None:
    dtypes = dict.fromkeys(outcome.dtype for outcome in outcomes)
    rows = [
        ["", *(text for dtype in dtypes for text in (dtype, "")), ""],
        ["operator", *DIRECTIONS * len(dtypes), "launches"],
    ]
    for operator, group in itertools.groupby(outcomes, lambda outcome: outcome.operator):
        cells = list(group)
        launches = sum(sum(cell.launches.values()) for cell in cells)
        rows.append([operator, *(cell.status for cell in cells), str(launches)])
    print(f"\n{table(rows)}\n")

    for outcome in outcomes:
        if outcome.is_failure:
            print(f"{outcome.status}: {outcome.operator}, {outcome.dtype}, {outcome.direction}")
            print(textwrap.indent(outcome.detail, "  "), end="\n\n")
    counts = collections.Counter(outcome.status for outcome in outcomes)
    print(table([(str(counts[s]), s, meaning) for s, meaning in STATUSES.items() if counts[s]]))
    if machine.saturates:
        print(f"The {machine.chip} has no Inf or NaN, so only finite values were compared.")
