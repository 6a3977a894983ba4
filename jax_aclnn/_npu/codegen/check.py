"""Compares a new kernel on the chip with its unfused launches.

Both start from the same arrays, so what lies between a result's rows must be equal too. Integers
and plain arithmetic must agree exactly. A function or a sum may round otherwise, and how far that
can move each result is found by nudging it in the unfused launches.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jax_aclnn._npu.codegen import samples
from jax_aclnn._npu.codegen.kernels import arguments_of
from jax_aclnn._npu.codegen.operations import RULES
from jax_aclnn._npu.codegen.plans import Loops
from jax_aclnn._npu.codegen.target import Use
from jax_aclnn._npu.codegen.unfused import emit_unfused, reduce_like
from jax_aclnn._npu.ir.dtypes import FLOAT32, identity_of, is_float
from jax_aclnn._npu.ir.nests import REDUCTIONS, ancestors_of, inputs_of, stored_node
from jax_aclnn._npu.ir.program import ArrayType, Generated, Launch, Program
from jax_aclnn._npu.memory.buffer_assignment import assign_buffers
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import copy
from jax_aclnn._npu.select.rules.arithmetic import absolute, add, less, multiply, select
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.selection import to_program
from jax_aclnn._npu.select.values import Value, filling, full, unbroadcast

# It runs a program so many times on these parameters, and returns each run's results.
Run = Callable[[Program, Sequence[np.ndarray], int], list[list[np.ndarray]]]

# A race would not give the same answer each time.
RUNS = 3
_SMALLEST_NUDGE = 2.0**-16
_COMBINE = {"add": np.add, "maximum": np.maximum, "minimum": np.minimum}


class Check:
    """A batch gets work for its first instance and its last, and none for those between."""

    def __init__(self, use: Use, binary: bytes, cores: int) -> None:
        (self._kernel, scalars), self._binary = use, binary
        self._arrays: list[ArrayType] = []
        self._batches: list[list[tuple[Loops, int]]] = []
        plans, tiles = self._kernel.plans, self._kernel.tiles
        for plan, extents, numbers in zip(plans, tiles, scalars, strict=True):
            first = samples.sample_loops(plan, extents, numbers, cores, self._arrays)
            self._batches.append([(first, cores)])
            if plan.capacity > 1:
                last = samples.sample_loops(plan, extents, numbers, 2, self._arrays)
                shared = {i: view for i, view in first.views.items() if i in plan.shared}
                idle = [(first, 0)] * (plan.capacity - 2)
                self._batches[-1] += [*idle, (last._replace(views={**last.views, **shared}), 2)]
        self._nests = [loops for batch in self._batches for loops, workers in batch if workers]
        self._stores = [
            (loops, i)
            for loops in self._nests
            for i, node in enumerate(loops.body)
            if node.name == "store"
        ]

    def find_problem(self, run: Run, run_kernel: Run, launches: int = 1) -> str | None:
        """``run_kernel`` gets the program that has the kernel, so many times in a row."""
        fused, unfused = self._fused(launches), self._unfused()
        lengths = (
            unbroadcast(view).size
            for loops in self._nests
            for i, view in loops.views.items()
            if loops.body[i].name in REDUCTIONS
        )
        for inputs in samples.sample_inputs(self._arrays, max(lengths, default=1)):
            first, *others = run_kernel(fused, inputs, RUNS)
            pairs = (pair for each in others for pair in zip(first, each, strict=True))
            if any(x.tobytes() != y.tobytes() for x, y in pairs):
                return "it gives different answers from run to run"
            with np.errstate(all="ignore"):
                if problem := self._compare(first, run(unfused, inputs, 1)[0], run, inputs):
                    return problem
        return None

    def _compare(
        self,
        actual: list[np.ndarray],
        expected: list[np.ndarray],
        run: Run,
        inputs: list[np.ndarray],
    ) -> str | None:
        excess = []
        for (loops, i), x, y in zip(self._stores, actual, expected, strict=True):
            if i in loops.part_strides:
                _combine_parts(loops, i, x)
            excess.append(_distance(x, y) - _slack(loops, i, y))
        nudges = self._nudges()
        while any((each > 0).any() for each in excess) and (nudge := next(nudges, None)):
            moved = run(self._unfused(nudge), inputs, 1)[0]
            for each, x, y in zip(excess, moved, expected, strict=True):
                distance = _distance(x, y)
                jumps = np.isinf(distance) if is_float(x.dtype) else distance > 0
                each[:] = np.where(jumps, 0, each - distance)
        for each, x, y in zip(excess, actual, expected, strict=True):
            if (wrong := np.flatnonzero(each > 0)).size:
                return (
                    f"{wrong.size:,} of a result's {x.size:,} elements differ from those of the "
                    f"unfused launches, such as {x[wrong[0]]} for {y[wrong[0]]}"
                )
        return None

    def _nudges(self) -> Iterator[tuple[int, int]]:
        """A node's position in any of the bodies, and a sign."""
        positions = {
            i for loops in self._nests for i in range(len(loops.body)) if _is_inexact(loops, i)
        }
        return ((i, sign) for i in sorted(positions, reverse=True) for sign in (1, -1))

    def _program(self, emit: Callable[[Callable[[Loops], Loops]], None]) -> Program:
        """Each result starts as a copy of a parameter."""
        with builder.building() as state:
            parameters = [filling(state.new_slot(each.nbytes), each) for each in self._arrays]
            slots = [builder.slot_of(loops.views[i]) for loops, i in self._stores]
            results = {slot: copy(parameters[slot]) for slot in slots}

            def into_results(loops: Loops) -> Loops:
                views = {
                    i: dataclasses.replace(view, storage=results[builder.slot_of(view)].storage)
                    for i, view in loops.views.items()
                    if loops.body[i].name == "store"
                }
                return loops._replace(views={**loops.views, **views})

            emit(into_results)
            program = to_program(
                f"the check of {self._kernel.name}", self._arrays, [], [*results.values()]
            )
        return assign_buffers(program)

    def _fused(self, launches: int) -> Program:
        def emit(into_results: Callable[[Loops], Loops]) -> None:
            batches = [[(into_results(loops), n) for loops, n in batch] for batch in self._batches]
            arguments, blocks = arguments_of(self._kernel.plans, batches)
            generated = Generated(self._kernel.text, blocks, 0, {})
            for _ in range(launches):
                builder.emit(Launch(self._kernel.name, tuple(arguments), "", generated=generated))

        return dataclasses.replace(self._program(emit), binaries={self._kernel.name: self._binary})

    def _unfused(self, nudge: tuple[int, int] = (-1, 0)) -> Program:
        def emit(into_results: Callable[[Loops], Loops]) -> None:
            for loops in map(into_results, self._nests):

                def adjust(i: int, x: Value, operands: list[Value], loops: Loops = loops) -> Value:
                    is_nudged = i == nudge[0] and _is_inexact(loops, i)
                    return _nudged(loops, i, x, operands, nudge[1]) if is_nudged else x

                emit_unfused(loops, adjust)

        return self._program(emit)


def _is_inexact(loops: Loops, i: int) -> bool:
    name, dtype, _, attribute = loops.body[i]
    return is_float(dtype) and (RULES[name].is_inexact if name in RULES else attribute == "add")


def _slack(loops: Loops, store: int, expected: np.ndarray) -> np.ndarray | float:
    """What is allowed before any nudge, which moves nothing where a result is flat.

    The plain arithmetic after an inexact step may round the other way even there.
    """
    if not is_float(expected.dtype):
        return 0
    limits = jnp.finfo(expected.dtype)
    if not any(_is_inexact(loops, i) for i in ancestors_of(loops.body, store)):
        return float(limits.tiny)
    sizes = np.nan_to_num(abs(expected.astype(np.float64)), posinf=0)
    return float(limits.tiny) + sizes * _smallest_step(expected.dtype)


def _smallest_step(dtype: np.dtype) -> float:
    return max(float(jnp.finfo(dtype).eps), _SMALLEST_NUDGE)


def _nudged(loops: Loops, i: int, x: Value, operands: list[Value], sign: int) -> Value:
    """Some aclnn kernels are accurate only absolutely, and a sum only relative to its terms."""
    wide, step = convert(x, FLOAT32), sign * _smallest_step(x.dtype)
    nudged = select(less(wide, 0), multiply(wide, 1 - step), multiply(wide, 1 + step))
    error = full(x.shape, _SMALLEST_NUDGE, FLOAT32)
    if loops.body[i].name not in RULES:
        sizes = absolute(convert(operands[0], FLOAT32))
        # Terms in half precision may round the other way, and their nudges may cancel in the sum.
        steps = (loops.body[j].dtype for j in inputs_of(loops.body, loops.body[i].operands[0]))
        coarsest = max(float(jnp.finfo(dtype).eps) for dtype in steps if is_float(dtype))
        error = add(
            multiply(reduce_like(loops, i, "add", sizes), _SMALLEST_NUDGE),
            multiply(reduce_like(loops, i, "maximum", sizes), 2 * coarsest),
        )
    return convert(add(nudged, multiply(error, sign)), x.dtype)


def _distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Infinite if only one of them is NaN."""
    x, y = x.astype(np.float64), y.astype(np.float64)
    is_same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(is_same, 0, np.nan_to_num(abs(x - y), nan=np.inf, posinf=np.inf))


def _combine_parts(loops: Loops, store: int, result: np.ndarray) -> None:
    """Into the first, as the unfused launches have them."""
    view, combiner = loops.views[store], stored_node(loops.body, store).attribute
    shape, strides = loops.extent_of(store)
    in_bytes = [stride * result.itemsize for stride in strides]
    parts = np.ndarray(shape, result.dtype, result, view.offset * result.itemsize, in_bytes)
    wide = parts.astype(np.float64 if is_float(result.dtype) else np.int64)
    parts[0] = _COMBINE[combiner].reduce(wide).astype(result.dtype)
    parts[1:] = identity_of(combiner, view.dtype)
