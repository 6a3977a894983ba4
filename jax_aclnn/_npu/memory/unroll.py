"""Work out every step of a run beforehand, for a program that the host alone steers."""

import operator
from collections.abc import Callable

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.program import (
    Block,
    Case,
    Compute,
    Fetch,
    ForeignCall,
    HostOperation,
    Instruction,
    Launch,
    Program,
    Register,
    While,
    walk,
)

# Loops may make this many launches in all, and this many steps. It bounds the time to compile.
MOST_REPEATED = 20_000


def _divide(a: int, b: int) -> int:
    return -1 if b == 0 else abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


# As the executor computes them.
_ARITHMETIC: dict[str, Callable[..., int]] = {
    "copy": operator.pos, "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "minimum": min, "maximum": max, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "equal": operator.eq, "not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le,
    "select": lambda which, a, b: a if which else b,
    "divide": _divide, "remainder": lambda a, b: a - b * _divide(a, b),
}  # fmt: skip


def unroll(program: Program) -> list[Instruction] | None:
    """The launches and the instructions about memory, in the order in which they run.

    None if the program waits for the device, calls foreign code, loops for too long, or takes
    other steps on each device.
    """
    if any(isinstance(each, Fetch | HostOperation | ForeignCall) for each, _ in walk(program.body)):
        return None
    run = _DryRun(program.register_count)
    return run.steps if run.follow(program.body, in_loop=False) else None


def _wrap(value: int, bits: int, is_signed: bool) -> int:
    half = is_signed << (bits - 1)
    return (value + half) % (1 << bits) - half


class _DryRun:
    def __init__(self, register_count: int) -> None:
        self.steps: list[Instruction] = []
        # None stands for what depends on the device.
        self._registers: list[int | None] = [0] * register_count
        self._launches_in_loops = self._loop_steps = 0

    def _read(self, operand: Register | int) -> int | None:
        if isinstance(operand, Register):
            return self._registers[operand.index]
        return _wrap(int(operand), 64, True)

    def _compute(self, instruction: Compute) -> None:
        register, operation, operands, dtype = instruction
        bits = 1 if dtype.kind == "b" else dtypes.bit_width(dtype)
        numbers = list(map(self._read, operands))
        if operation == "position" or None in numbers:
            self._registers[register.index] = None
            return
        value = _ARITHMETIC[operation](*numbers)
        self._registers[register.index] = _wrap(value, bits, dtype.kind == "i" or bits == 64)

    def follow(self, block: Block, in_loop: bool) -> bool:
        """False if it gave up."""
        for instruction in block:
            if isinstance(instruction, Compute):
                self._compute(instruction)
            elif isinstance(instruction, While):
                if not self._follow_loop(instruction):
                    return False
            elif isinstance(instruction, Case):
                chosen, branches = self._read(instruction.selector), instruction.branches
                if chosen is None or not self.follow(
                    branches[chosen if 0 <= chosen < len(branches) else -1], in_loop
                ):
                    return False
            else:
                self.steps.append(instruction)
                self._launches_in_loops += in_loop and isinstance(instruction, Launch)
        return max(self._launches_in_loops, self._loop_steps) <= MOST_REPEATED

    def _follow_loop(self, loop: While) -> bool:
        while self.follow(loop.condition, in_loop=True):
            if not (goes_on := self._read(loop.predicate)):
                return goes_on is not None
            self._loop_steps += 1
            if not self.follow(loop.body, in_loop=True):
                break
        return False
