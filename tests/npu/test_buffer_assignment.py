"""Buffer assignment on small programs, against a model in which every write has new memory."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from jax_aclnn._npu.ir.program import (
    Allocate,
    Argument,
    ArrayType,
    Assign,
    Case,
    Compute,
    Fetch,
    Launch,
    MakeUnique,
    Program,
    Register,
    Share,
    Slice,
    Tensor,
    While,
    walk,
)
from jax_aclnn._npu.memory import heap
from jax_aclnn._npu.memory.buffer_assignment import assign_buffers
from jax_aclnn._npu.memory.trip_counts import annotate_trip_counts

BYTE, INT, BOOL = np.dtype("int8"), np.dtype("int32"), np.dtype(bool)
SIZES = (600, 600, 600, 2000)


def launch(kernel, inputs, outputs):
    def tensors(slots):
        return tuple(Tensor(slot, BYTE, (size,)) for slot, size in slots)

    inputs, outputs = tensors(inputs), tensors(outputs)
    return Launch(
        kernel, (Argument("x", "tensors", inputs), Argument("y", "tensors", outputs, True)), ""
    )


class Writer:
    """Writes a random program as kernel selection would. A value is a slot and a size."""

    def __init__(self, seed):
        self.random, self.slots, self.registers = (
            random.Random(seed),
            itertools.count(),
            itertools.count(),
        )

    def program(self):
        choose = self.random
        parameters = [self.new(size) for size in SIZES]
        constant, body = self.new(600), []
        values = self.fill(body, [*parameters, constant], depth=0)
        if choose.random() < 0.3:
            body.append(Fetch(Register(0), parameters[0][0], BYTE, ""))
        results = [
            (slot, ArrayType((size,), BYTE)) for slot, size in choose.choices(values[-9:], k=4)
        ]
        types = [ArrayType((size,), BYTE) for size in SIZES]
        donated = [i for i in range(len(SIZES)) if choose.random() < 0.7]
        counts = next(self.slots), next(self.registers)
        return Program("", types, donated, {constant[0]: bytes(600)}, body, results, *counts)

    def new(self, size):
        return next(self.slots), size

    def pick(self, values, size=None):
        values = [value for value in values if size in (None, value[1])]
        return self.random.choice(values[-3:] if self.random.random() < 0.7 else values)

    def alias(self, block, value):
        block.append(Share((alias := self.new(value[1]))[0], value[0]))
        return alias

    def fill(self, block, values, depth):
        values = list(values)
        for _ in range(self.random.randint(0 if depth else 4, 5 if depth else 12)):
            kind = self.random.choice(
                ["Add", "Add", "Mm", "update", "loop", "branch"][: 4 if depth > 2 else 6]
            )
            x = self.pick(values)
            if kind == "update":
                values.append(result := self.alias(block, x))
                block += [
                    MakeUnique(result[0], ""),
                    launch("update", [self.pick(values[:-1])], [result]),
                ]
            elif kind in ("loop", "branch"):
                values += getattr(self, kind)(block, values, depth)
            else:
                other = self.pick(values, x[1] if kind == "Add" else None)
                values.append(
                    result := self.new(x[1] if kind == "Add" else self.random.choice(SIZES))
                )
                block += [Allocate(*result, ""), launch(f"aclnn{kind}", [x, other], [result])]
        return values

    def assign(self, block, targets, values):
        aliases = [self.alias(block, self.pick(values, size)) for _, size in targets]
        block += [
            Share(target[0], alias[0]) for target, alias in zip(targets, aliases, strict=True)
        ]

    def loop(self, block, values, depth):
        carries = [self.new(self.pick(values)[1]) for _ in range(self.random.randint(1, 3))]
        self.assign(block, carries, values)
        counter, goes_on = Register(next(self.registers)), Register(next(self.registers))
        test, body = [], []
        if self.random.random() < 0.5:
            block.append(Compute(counter, "copy", (0,), INT))
            test.append(Compute(goes_on, "less", (counter, self.random.randrange(5)), BOOL))
            body.append(Compute(counter, "add", (counter, 1), INT))
        else:
            test.append(Fetch(goes_on, self.fill(test, values + carries, 3)[-1][0], BYTE, ""))
        self.assign(body, carries, self.fill(body, values + carries, depth + 1))
        block.append(While(test, goes_on, body))
        return carries

    def branch(self, block, values, depth):
        results = [self.new(self.pick(values)[1]) for _ in range(self.random.randint(1, 2))]
        branches = ([], [], [])[: self.random.randint(2, 3)]
        for branch in branches:
            self.assign(branch, results, self.fill(branch, values, depth + 1))
        block.append(Case(Register(next(self.registers)), branches))
        return results


class Model:
    """Runs a program. An array is a hash of how it was made, and a seed makes the decisions."""

    def __init__(self, program, seed):
        self.program, self.decide, self.registers = program, random.Random(seed), {}
        self.arguments = [*range(len(program.parameters)), *program.constants]
        self.slots = {slot: hash((slot,)) for slot in self.arguments}

    def results(self):
        self.run(self.program.body)
        return [self.read(slot) for slot, _ in self.program.results]

    def read(self, slot):
        return self.slots[slot]

    def write(self, slot, value, inputs, kernel):
        self.slots[slot] = value

    def run(self, block):
        for instruction in block:
            match instruction:
                case Share(slot, source):
                    self.slots[slot] = self.slots[source]
                case Assign():
                    self.assign(*instruction)
                case Launch(kernel, (inputs, outputs)):
                    inputs, output = [x.slot for x in inputs.value], outputs.value[0].slot
                    read = inputs + [output] * (kernel == "update")
                    self.write(output, hash((len(kernel), *map(self.read, read))), inputs, kernel)
                case Fetch(register, slot):
                    self.registers[register] = hash((self.read(slot), self.decide.random())) % 3
                case Compute(register, operation, operands):
                    a, b = [self.registers.get(x, x) for x in (*operands, 0)[:2]]
                    self.registers[register] = a < b if operation == "less" else a + b
                case While(test, predicate, body):
                    while self.run(test) or self.registers[predicate]:
                        self.run(body)
                case Case(_, branches):
                    self.run(self.decide.choice(branches))


class Memory(Model):
    """The same on the slices that were assigned. A write wipes out all that it may overrun."""

    def __init__(self, program, seed):
        super().__init__(program, seed)
        self.sizes = [*SIZES, *map(len, program.constants.values())]
        self.contents = {
            Slice(i, 0): (self.slots[s], self.sizes[i]) for i, s in enumerate(self.arguments)
        }
        self.slots = {slot: (Slice(i, 0), self.sizes[i]) for i, slot in enumerate(self.arguments)}
        self.sizes += [allocation.nbytes for allocation in program.allocations]

    def results(self):
        results = super().results()
        for slot, array_type in self.program.results:
            (allocation, offset), _ = self.slots[slot]
            assert allocation != len(self.arguments)
            assert (offset, self.sizes[allocation]) == (0, array_type.nbytes)
        return results

    def read(self, slot):
        return self.contents[self.slots[slot][0]][0]

    def write(self, slot, value, inputs, kernel):
        own, size = self.slots[slot]
        assert own.allocation in self.program.donated or own.allocation >= len(self.arguments)
        assert own.offset % 512 == 0 and own.offset + size <= self.sizes[own.allocation]

        def is_hit(other, other_size):
            return other.allocation == own.allocation and (
                -size - heap.SPARE_BYTES < own.offset - other.offset < other_size + heap.SPARE_BYTES
            )

        for each in inputs:
            assert not is_hit(*self.slots[each]) or (kernel, self.slots[each]) == (
                "aclnnAdd",
                (own, size),
            )
        self.contents = {s: held for s, held in self.contents.items() if not is_hit(s, held[1])}
        self.contents[own] = value, size

    def assign(self, slot, nbytes, slices, live, keeps_contents):
        free = [each for each in slices if all(self.slots[other][0] != each for other in live)]
        if keeps_contents and self.slots[slot][0] in free:
            return
        self.slots["before"], self.slots[slot] = self.slots.get(slot), (free[0], nbytes)
        if keeps_contents:
            self.write(slot, self.read("before"), ["before"], "copy")


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 5000), marks=pytest.mark.long)], ids=str
)
def test_every_path_through_a_random_program_reads_what_it_wrote(seeds):
    for seed in seeds:
        program = Writer(seed).program()
        assigned = assign_buffers(program)
        for path in range(4):
            assert Memory(assigned, path).results() == Model(program, path).results(), seed


def counted(start, limit, step, body=()):
    counter, spare, goes_on = map(Register, range(3))
    steps = [Compute(spare, "add", (counter, step), INT), Compute(counter, "copy", (spare,), INT)]
    test = [Compute(goes_on, "less", (counter, limit), BOOL)]
    setup = [Compute(spare, "copy", (start,), INT), Compute(counter, "copy", (spare,), INT)]
    return [*setup, While(test, goes_on, [*body, *steps])]


@pytest.mark.parametrize(
    ("start", "limit", "step", "expected"),
    [
        (0, 5, 1, 5),
        (2, 9, 3, 3),
        (4, 4, 1, 0),
        (0, 5, -1, None),
        (Register(7), 5, 1, None),
        (0, Register(7), 1, None),
        (0, 5, Register(7), None),
    ],
)
def test_trip_counts(start, limit, step, expected):
    assert annotate_trip_counts(counted(start, limit, step))[-1].trip_count == expected


def test_a_counter_that_an_earlier_loop_has_moved_is_no_constant():
    block = counted(0, 5, 1)
    assert [each.trip_count for each in annotate_trip_counts(block + block[-1:])[-2:]] == [5, None]


def test_the_plan_of_a_loop_does_not_depend_on_its_length():
    def assigned(steps):
        step = [Allocate(2, 600, ""), launch("aclnnMm", [(1, 600)], [(2, 600)]), Share(1, 2)]
        body, types = [Share(1, 0), *counted(0, steps, 1, step)], [ArrayType((600,), BYTE)]
        program = assign_buffers(Program("", types, [0], {}, body, [(1, types[0])], 3, 3))
        assignments = [each for each, _ in walk(program.body) if isinstance(each, Assign)]
        return dataclasses.replace(program, body=assignments)

    assert assigned(10**12) == assigned(9)
    assert {*assigned(9).body[0].slices} == {Slice(0, 0), Slice(1, 0)}


@pytest.mark.parametrize(("kernel", "expected"), [("aclnnMm", True), ("aclnnNonzero", False)])
def test_a_kernel_that_waits_for_the_stream_is_never_captured(kernel, expected):
    body = [Allocate(1, 600, ""), *[launch(kernel, [(0, 600)], [(1, 600)])] * 8]
    types = [ArrayType((600,), BYTE)]
    program = Program("", types, [], {}, body, [(1, types[0])], 2, 0)
    assert assign_buffers(program).is_replayable == expected


def test_the_pieces_of_a_flat_update_land_in_their_parameters():
    """The leaves are joined, updated as one array, and split by one launch."""
    count, leaf = 200, ArrayType((12,), BYTE)
    leaves, pieces = ([(first + i, 12) for i in range(count)] for first in (0, count))
    flat = 2 * count, 12 * count
    body = [Allocate(*flat, ""), launch("aclnnCat", leaves, [flat])]
    body += [*(Allocate(*piece, "") for piece in pieces), launch("aclnnSplit", [flat], pieces)]
    results = [(slot, leaf) for slot, _ in pieces]
    program = assign_buffers(Program("", [leaf] * count, range(count), {}, body, results, 401, 0))
    slices = [each.slices for each in program.body if isinstance(each, Assign)]
    assert slices[1:] == [(Slice(i, 0),) for i in range(count)] and len(program.allocations) == 1


@pytest.mark.parametrize("seed", range(5))
def test_chunks_that_live_together_lie_apart(seed):
    choose = random.Random(seed)
    sizes = [1, 447, 448, 449, 512, 960, 961, 5000, 70_000]
    births = [choose.randrange(99) for _ in range(150)]
    chunks = [heap.Chunk(choose.choice(sizes), [(t, t + choose.randrange(30))]) for t in births]
    lenders = [heap.Chunk(size, [(0, 20), (80, 200)]) for size in sizes]
    places, total = heap.pack(chunks, lenders)
    capacities = [*sizes, total]
    placed = sorted(
        [*zip(places, chunks, strict=True), *(((i, 0), x) for i, x in enumerate(lenders))]
    )
    for ((lender, start), first), (later, second) in itertools.combinations(placed, 2):
        pairs = itertools.product(first.intervals, second.intervals)
        if lender == later[0] and any(a <= d and c <= b for (a, b), (c, d) in pairs):
            assert start + first.nbytes + 64 <= later[1]
    assert all(start % 512 == 0 and start + x.nbytes <= capacities[i] for (i, start), x in placed)
    assert {lender for lender, _ in places} > {len(lenders)}
    live = [[x for x in chunks if x.intervals[0][0] <= t <= x.intervals[0][1]] for t in births]
    assert total < 1.15 * max(sum(x.nbytes + 512 for x in each) for each in live)
