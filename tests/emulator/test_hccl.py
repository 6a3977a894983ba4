"""The emulator's HCCL, called through its C interface. NumPy gives the answers."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from calling import A2, ASCEND_950, POINTER, SIZE, StatusError, cann, f32, fails_with, unwritten

from jax_aclnn.testing import emulator

TYPES = dict(
    int8=0, int16=1, int32=2, float16=3, float32=4, int64=5, uint64=6, uint8=7, uint16=8, uint32=9,
    float64=10, bfloat16=11,
)  # fmt: skip
SUM, PRODUCT, MAXIMUM, MINIMUM = range(4)
SEND, RECEIVE = range(2)
PARAMETER, NULL, INTERNAL, UNSUPPORTED, TIMEOUT, RUNTIME, AGAIN, NO_MEMORY = (
    1,
    2,
    4,
    5,
    9,
    15,
    20,
    24,
)
ABORTED, STREAM_TIMEOUT, FAULT, REPLAY_FAILED = 107023, 507048, 507015, 507011
FLOAT32, ONE = TYPES["float32"], SIZE(1)


class Item(ctypes.Structure):
    _fields_ = (
        ("direction", ctypes.c_int),
        ("buffer", POINTER),
        ("count", SIZE),
        ("type", ctypes.c_int),
        ("peer", ctypes.c_uint32),
    )


def create(function, *arguments):
    handle = POINTER()
    cann(function, ctypes.byref(handle), *arguments)
    return handle


def violations():
    kinds = [violation.kind for violation in emulator.violations()]
    emulator.clear_records()
    return kinds


def status(future):
    error = future.exception()
    assert error is None or isinstance(error, StatusError), error
    return int(str(error).partition(":")[0]) if error else 0


def until_called(function, times=1):
    """A call is counted under the emulator's lock, so by then it has returned or is waiting."""
    while emulator.call_counts()[function] < times:
        time.sleep(0.001)


def offset(pointer, size):
    return POINTER(pointer.value + size)


class Device:
    """A device, its thread and its stream. Call the methods on that thread."""

    def __init__(self, number):
        self.number, self.memory, self.comm = number, [], None
        self.thread = ThreadPoolExecutor(1, initializer=cann, initargs=("aclrtSetDevice", number))
        self.stream = self.do(lambda _: create("aclrtCreateStream"))

    def start(self, action):
        return self.thread.submit(action, self)

    def do(self, action):
        return self.start(action).result()

    def put(self, array):
        self.memory.append(memory := create("aclrtMalloc", SIZE(array.nbytes), 0))
        cann("jax_aclnn_emulator_write", memory, array.tobytes(), SIZE(array.nbytes))
        return memory

    def peek(self, memory, like):
        data = ctypes.create_string_buffer(like.nbytes)
        cann("jax_aclnn_emulator_read", data, memory, SIZE(like.nbytes))
        return np.frombuffer(data.raw, like.dtype).reshape(like.shape)

    def wait(self):
        cann("aclrtSynchronizeStream", self.stream)

    def get(self, memory, like):
        self.wait()
        return self.peek(memory, like)

    def call(self, function, *arguments, comm=None):
        cann(function, *arguments, comm or self.comm, self.stream)

    def queue_reduction(self, x, op=SUM, comm=None):
        memory = self.put(x)
        self.call("HcclAllReduce", memory, memory, SIZE(x.size), TYPES[x.dtype.name], op, comm=comm)
        return memory

    def all_reduce(self, x, op=SUM, comm=None):
        return self.get(self.queue_reduction(x, op, comm), x)

    def transfer(self, *items):
        self.call("HcclBatchSendRecv", (Item * len(items))(*items), len(items))

    def capture(self, action):
        cann("aclmdlRICaptureBegin", self.stream, 1)
        action()
        cann("aclmdlRICaptureEnd", self.stream, ctypes.byref(graph := POINTER()))
        return graph

    def close(self):
        cann("aclrtDestroyStream", self.stream)
        for memory in self.memory:
            cann("aclrtFree", memory)


class Server:
    is_beyond_repair = False

    def __init__(self):
        self.devices, self.comms = [Device(number) for number in range(3)], []
        for device, comm in zip(self.devices, self.connect(0, 1, 2), strict=True):
            device.comm = comm

    def connect(self, *numbers):
        comms = (POINTER * len(numbers))()
        cann("HcclCommInitAll", len(numbers), (ctypes.c_int32 * len(numbers))(*numbers), comms)
        self.comms += map(POINTER, comms)
        return self.comms[-len(numbers) :]

    def destroy(self, comm):
        cann("HcclCommDestroy", comm)
        self.comms.remove(comm)

    def start(self, action, numbers=(0, 1, 2)):
        return [self.devices[number].start(action) for number in numbers]

    def each(self, action, numbers=(0, 1, 2)):
        return [future.result() for future in self.start(action, numbers)]

    def statuses(self, action, numbers=(0, 1, 2)):
        return list(map(status, self.start(action, numbers)))

    def link(self):
        """After this, a sum of one float32 is queued without waiting for the other ranks."""
        self.each(lambda d: d.all_reduce(f32(0)))
        emulator.clear_records()


@pytest.fixture
def server(device):
    cann("jax_aclnn_emulator_set_device_count", 3, returns=None)
    yield (server := Server())
    assert violations() == []
    if server.is_beyond_repair:
        emulator.reset()
        cann("jax_aclnn_emulator_set_device_count", 3, returns=None)
    else:
        server.each(Device.close)
        for comm in server.comms:
            cann("HcclCommDestroy", comm)
    for each in server.devices:
        each.do(lambda d: cann("aclrtResetDevice", d.number))
        each.thread.shutdown()
    assert violations() == []


def lose_patience():
    cann("jax_aclnn_emulator_set_patience", 30, returns=None)


def numbers(dtype, *shape):
    return np.random.default_rng(0).integers(1, 5, shape).astype(jnp.dtype(dtype))


@pytest.mark.parametrize("dtype", TYPES)
def test_reductions_and_the_dtypes_that_they_refuse(server, dtype):
    x = numbers(dtype, 3, 3, 2)

    def scatter(d, op):
        mine, out = x[d.number], d.put(x[0, 0])
        d.call("HcclReduceScatter", d.put(mine), out, SIZE(2), TYPES[dtype], op)
        return d.get(out, x[0, 0])

    for op, reference in enumerate((np.sum, np.prod, np.max, np.min)):
        actions = lambda d, op=op: d.all_reduce(x[d.number], op), functools.partial(scatter, op=op)
        lacks_product = op == PRODUCT and dtype in ("int16", "bfloat16")
        if dtype.startswith("u") or dtype == "float64" or lacks_product:
            assert [server.statuses(action) for action in actions] == [[UNSUPPORTED] * 3] * 2
            continue
        expected = reference(x.astype(np.float64), 0).astype(x.dtype)
        np.testing.assert_array_equal(server.each(actions[0]), [expected] * 3)
        np.testing.assert_array_equal(server.each(actions[1]), expected)


@pytest.mark.parametrize(("soc", "expected"), [(A2, UNSUPPORTED), (ASCEND_950, 0)])
def test_only_the_950_reduces_float64(server, soc, expected):
    cann("jax_aclnn_emulator_set_soc", soc.encode(), returns=None)
    assert server.statuses(lambda d: d.all_reduce(np.ones(1))) == [expected] * 3


@pytest.mark.parametrize("dtype", TYPES)
def test_transfers_keep_every_bit(server, dtype):
    size = jnp.dtype(dtype).itemsize
    x = np.random.default_rng(0).integers(256, size=(3, 3, 2 * size), dtype=np.uint8)
    two, kind = SIZE(2), TYPES[dtype]

    def move(d):
        mine, outs = d.put(x[d.number]), [d.put(x[0] * 0) for _ in range(3)]
        d.call("HcclAllGather", mine, outs[0], two, kind)
        d.call("HcclAlltoAll", mine, two, kind, outs[1], two, kind)
        after, before = (d.number + 1) % 3, (d.number - 1) % 3
        d.transfer(Item(RECEIVE, outs[2], 6, kind, before), Item(SEND, mine, 6, kind, after))
        return [d.get(out, x[0]) for out in outs]

    gathered, exchanged, passed = zip(*server.each(move), strict=True)
    np.testing.assert_array_equal(gathered, [x[:, 0]] * 3)
    np.testing.assert_array_equal(exchanged, x.swapaxes(0, 1))
    np.testing.assert_array_equal(passed, np.roll(x, 1, 0))


def test_a_rank_is_a_position_in_the_list_and_is_recorded(server):
    comms = dict(zip((2, 0), server.connect(2, 0), strict=True))

    def gather(d):
        out = d.put(f32(d.number, d.number))
        share = offset(out, 0 if d.number == 2 else 4)
        d.call("HcclAllGather", share, out, ONE, FLOAT32, comm=comms[d.number])
        return d.get(out, f32(0, 0)).tolist()

    assert server.each(gather, (0, 2)) == [[2, 0]] * 2
    records = sorted(emulator.collectives(), key=lambda record: record.device)
    assert records == [
        emulator.Collective("HcclAllGather", number, (2, 0), "float32", None, 4, 8)
        for number in (0, 2)
    ]


def test_a_batch_involves_only_its_peers_and_pairs_items_by_size(server):
    def exchange(d):
        small, large = d.put(f32(d.number)), d.put(f32(5, 6) * (1 - d.number))
        if d.number == 0:
            own = d.put(f32(9))
            to_self = Item(SEND, own, 1, FLOAT32, 0), Item(RECEIVE, small, 1, FLOAT32, 0)
            d.transfer(Item(SEND, own, 1, FLOAT32, 1), Item(SEND, large, 2, FLOAT32, 1), *to_self)
        else:
            d.transfer(Item(RECEIVE, large, 2, FLOAT32, 0), Item(RECEIVE, small, 1, FLOAT32, 0))
        return [*d.get(small, f32(0)), *d.get(large, f32(0, 0))]

    assert server.each(exchange, (0, 1)) == [[9, 5, 6]] * 2


def test_each_step_rounds_and_the_order_varies_unless_it_is_fixed(server, monkeypatch):
    x = np.array([[2048], [1], [1]], np.float16)

    def sums():
        calls = [server.each(lambda d: d.all_reduce(x[d.number]).item()) for _ in range(3)]
        assert all(len(set(results)) == 1 for results in calls)
        return {results[0] for results in calls}

    assert sums() == {2048, 2050}
    server.each(lambda d: cann("HcclSetConfig", 0, 1))
    assert sums() == {2048}
    server.each(lambda d: cann("HcclSetConfig", 0, 0))
    assert sums() == {2048, 2050}

    monkeypatch.setenv("HCCL_DETERMINISTIC", "true")
    for device, comm in zip(server.devices, server.connect(0, 1, 2), strict=True):
        device.comm = comm
    server.each(lambda d: cann("HcclSetConfig", 0, 0))
    assert sums() == {2048}


def test_narrow_integers_saturate_and_wide_ones_wrap(server):
    assert server.each(lambda d: d.all_reduce(np.int8([100])).item()) == [127] * 3
    assert server.each(lambda d: d.all_reduce(np.int32([2**30])).item()) == [-(2**30)] * 3


def test_refused_arguments(server):
    d, largest = server.devices[0], 0x7FFFFFFFF
    a, b = d.do(lambda d: [d.put(np.zeros(16, np.float32)) for _ in range(2)])

    def refusal(function, *arguments):
        return status(d.start(lambda d: d.call(function, *arguments)))

    def batch(*items):
        return status(d.start(lambda d: d.transfer(*items)))

    assert refusal("HcclAllReduce", None, None, SIZE(0), 99, 99) == batch() == 0
    assert refusal("HcclAllReduce", a, b, SIZE(largest + 1), FLOAT32, SUM) == PARAMETER
    assert refusal("HcclAllReduce", a, b, SIZE(largest), 12, SUM) == UNSUPPORTED
    assert refusal("HcclAllGather", a, b, ONE, -1) == UNSUPPORTED
    assert refusal("HcclAllReduce", a, b, ONE, FLOAT32, 4) == PARAMETER
    assert refusal("HcclAlltoAll", a, ONE, FLOAT32, a, ONE, FLOAT32) == PARAMETER
    assert refusal("HcclAlltoAll", a, ONE, FLOAT32, b, SIZE(2), FLOAT32) == PARAMETER
    assert refusal("HcclAlltoAll", a, ONE, FLOAT32, b, ONE, TYPES["int32"]) == PARAMETER
    assert batch(Item(SEND, a, 1, FLOAT32, 3)) == batch(Item(2, a, 1, FLOAT32, 1)) == PARAMETER
    assert batch(Item(SEND, a, 1, FLOAT32, 0)) == PARAMETER
    assert violations() == [] and emulator.collectives() == []

    assert refusal("HcclAllReduce", None, b, ONE, FLOAT32, SUM) == NULL
    with fails_with(NULL):
        d.do(lambda d: cann("HcclAllGather", a, b, ONE, FLOAT32, d.comm, None))
    assert refusal("HcclAllReduce", offset(a, 2), b, ONE, FLOAT32, SUM) == PARAMETER
    assert refusal("HcclAllReduce", a, offset(a, 4), SIZE(2), FLOAT32, SUM) == PARAMETER
    assert refusal("HcclAllGather", offset(a, 4), a, ONE, FLOAT32) == PARAMETER
    assert refusal("HcclAlltoAll", a, ONE, FLOAT32, offset(a, 8), ONE, FLOAT32) == PARAMETER
    assert batch(Item(SEND, a, 1, FLOAT32, 1), Item(RECEIVE, a, 1, FLOAT32, 2)) == PARAMETER
    assert violations() == ["bad_argument"] * 2 + ["misaligned"] + ["overlap"] * 4


@pytest.mark.parametrize("kind", ["out_of_bounds", "use_after_free", "wrong_device", "bad_address"])
def test_bad_memory_faults_its_own_rank_and_gives_the_others_nan(server, kind):
    elsewhere, host = server.devices[1].do(lambda d: d.put(f32(1, 1))), f32(1, 1)

    def reduce(d):
        memory, out = d.put(f32(1, 1)), d.put(f32(0, 0))
        if d.number == 0:
            bad = dict(out_of_bounds=offset(memory, 4), wrong_device=elsewhere)
            memory = (bad | {"bad_address": POINTER(host.ctypes.data)}).get(kind, memory)
        d.call("HcclAllReduce", memory, out, SIZE(2), FLOAT32, SUM)
        if d.number == 0 and kind == "use_after_free":
            cann("aclrtFree", d.memory.pop(-2))
        return out

    outs = server.each(reduce)
    assert server.statuses(Device.wait) == [FAULT, 0, 0]
    assert unwritten(server.devices[2].peek(outs[2], host)) and violations() == [kind]


def test_nothing_runs_before_a_wait_and_a_late_rank_is_waited_for(server):
    server.link()
    outs = server.each(lambda d: d.queue_reduction(f32(d.number + 1)), (0, 1))
    first = server.devices[0]
    with fails_with(107000):
        first.do(lambda d: cann("aclrtMemset", outs[0], SIZE(4), 0, SIZE(4)))
    assert violations() == ["missing_synchronisation"]
    state = ctypes.c_int()
    for _ in range(3):
        first.do(lambda d: cann("aclrtStreamQuery", d.stream, ctypes.byref(state)))
        assert state.value == 1
    waiting = first.start(lambda d: d.get(outs[0], f32(0)))
    until_called("aclrtSynchronizeStream")
    assert not waiting.done()
    late = server.devices[2].do(lambda d: d.queue_reduction(f32(10)))
    assert waiting.result() == 13
    assert unwritten(first.peek(late, f32(0)))
    assert server.each(lambda d: d.get([*outs, late][d.number], f32(0))) == [13] * 3


def test_a_full_queue_waits_for_the_late_rank(server):
    server.link()

    def fill(d):
        memory = d.queue_reduction(f32(1))
        for _ in range(2047):
            cann("aclrtMemsetAsync", d.memory[0], SIZE(4), 0, SIZE(4), d.stream)
        cann("aclrtMemsetAsync", d.memory[0], SIZE(4), 0, SIZE(4), d.stream)
        return d.get(memory, f32(0))

    full = server.devices[0].start(fill)
    until_called("aclrtMemsetAsync", 2048)
    assert not full.done() and emulator.call_counts()["aclrtSynchronizeStream"] == 0
    assert [*server.each(lambda d: d.all_reduce(f32(1)), (1, 2)), full.result()] == [3] * 3


@pytest.mark.parametrize(
    ("odd_one", "words"),
    [
        (lambda d: d.all_reduce(f32(1, 2)), "of 2 float32"),
        (lambda d: d.all_reduce(np.int32([1])), "of 1 int32"),
        (lambda d: d.all_reduce(f32(1), MAXIMUM), "by max"),
        (lambda d: d.transfer(Item(SEND, d.put(f32(1)), 1, FLOAT32, 0)), "HcclBatchSendRecv"),
    ],
)
@pytest.mark.parametrize("is_linked", [False, True])
def test_ranks_that_disagree_all_fail(server, odd_one, words, is_linked):
    if is_linked:
        server.link()
    others = server.start(lambda d: d.all_reduce(f32(1)), (0, 1))
    until_called("HcclAllReduce", 2)
    assert status(server.devices[2].start(odd_one)) == PARAMETER
    assert list(map(status, others)) == [STREAM_TIMEOUT if is_linked else PARAMETER] * 2
    assert words in emulator.violations()[0].message and violations() == ["collective_mismatch"]


def test_a_send_must_be_what_the_peer_receives(server):
    def transfer(d):
        d.transfer(Item(d.number, d.put(f32(1, 2)), 1 + d.number, FLOAT32, 1 - d.number))

    assert server.statuses(transfer, (0, 1)) == [PARAMETER] * 2
    assert violations() == ["collective_mismatch"]


def test_two_communicators_in_different_orders(server):
    pairs = server.connect(0, 1), server.connect(0, 1)
    reduce = lambda d: d.all_reduce(f32(1), comm=pairs[d.number][d.number])  # noqa: E731
    assert server.statuses(reduce, (0, 1)) == [PARAMETER] * 2
    assert "different orders" in emulator.violations()[0].message
    assert violations() == ["collective_mismatch"]


def test_three_streams_that_wait_in_a_circle(server):
    pairs = [(0, 1), (1, 2), (2, 0)]
    comms = [server.connect(*pair) for pair in pairs]
    for pair, both in zip(pairs, comms, strict=True):
        server.each(lambda d, p=pair, b=both: d.all_reduce(f32(1), comm=b[p.index(d.number)]), pair)

    def next_then_previous(d):
        d.queue_reduction(f32(1), comm=comms[d.number][0])
        d.queue_reduction(f32(1), comm=comms[d.number - 1][1])

    server.each(next_then_previous)
    assert STREAM_TIMEOUT in server.statuses(Device.wait)
    assert "circle" in emulator.violations()[0].message and violations() == ["collective_mismatch"]


@pytest.mark.parametrize(("is_linked", "expected"), [(False, TIMEOUT), (True, STREAM_TIMEOUT)])
def test_a_rank_that_never_arrives(server, is_linked, expected):
    if is_linked:
        server.link()
    lose_patience()
    assert server.statuses(lambda d: d.all_reduce(f32(1)), (0,)) == [expected]
    assert "waited for device 1" in emulator.violations()[0].message
    assert violations() == ["missing_rank"]


def test_a_caller_that_only_polls_is_not_left_polling(server):
    server.link()
    lose_patience()

    def poll(d):
        d.queue_reduction(f32(1))
        state = ctypes.c_int(1)
        while state.value:
            cann("aclrtStreamQuery", d.stream, ctypes.byref(state))
        d.wait()

    assert server.statuses(poll, (0,)) == [STREAM_TIMEOUT] and violations() == ["missing_rank"]


def test_a_failed_rank_leaves_the_others_stuck_until_their_streams_are_aborted(server):
    server.link()
    emulator.fail_next("HcclAllReduce", INTERNAL)
    assert server.statuses(lambda d: d.all_reduce(f32(1)), (0,)) == [INTERNAL]
    stuck = server.start(lambda d: d.all_reduce(f32(1)), (1, 2))
    until_called("aclrtSynchronizeStream", 2)
    cann("HcclGetCommAsyncError", server.comms[1], ctypes.byref(error := ctypes.c_int(-1)))
    server.destroy(server.comms[0])
    assert error.value == 0 and not any(future.done() for future in stuck)

    with fails_with(107003):
        cann("aclrtStreamAbort", server.devices[1].stream)
    assert violations() == ["wrong_context"]
    for d in server.devices[1:]:
        cann("aclrtSetCurrentContext", default_context(d.number))
        cann("aclrtStreamAbort", d.stream)
    cann("aclrtSetCurrentContext", default_context(0))
    assert list(map(status, stuck)) == [ABORTED] * 2 and violations() == []

    assert server.statuses(lambda d: d.all_reduce(f32(1)), (1,)) == [INTERNAL]
    assert violations() == ["use_after_abort"]
    for comm in list(server.comms):
        server.destroy(comm)
    fresh = server.connect(0, 1, 2)
    assert server.each(lambda d: d.all_reduce(f32(1), comm=fresh[d.number])) == [3] * 3


def default_context(number):
    cann("aclrtSetDevice", number)
    context = create("aclrtGetCurrentContext")
    cann("aclrtResetDevice", number)
    return context


def test_a_thread_that_is_stuck_linking_is_freed_by_destroying_its_communicator(server):
    [stuck] = server.start(lambda d: d.all_reduce(f32(1)), (0,))
    until_called("HcclAllReduce")
    other = server.connect(1, 2)[0]
    with fails_with(INTERNAL):
        server.connect(0, 1)
    with fails_with(INTERNAL):
        server.devices[0].queue_reduction(f32(1))
    assert violations() == ["concurrent_collectives"] * 2
    server.destroy(other)
    with fails_with(AGAIN):
        server.destroy(server.comms[0])
    assert not stuck.done()
    server.destroy(server.comms[0])
    assert status(stuck) == INTERNAL


def test_destroying_a_communicator_too_early_twice_or_never(server):
    server.link()
    server.each(lambda d: d.queue_reduction(f32(1)))
    server.destroy(comm := server.comms[0])
    assert violations() == ["missing_synchronisation"]
    assert server.statuses(Device.wait) == [STREAM_TIMEOUT] * 3
    with fails_with(PARAMETER):
        cann("HcclCommDestroy", comm)
    assert server.statuses(lambda d: d.all_reduce(f32(1)), (0,)) == [PARAMETER]
    assert violations() == ["double_destroy", "use_after_destroy"]
    assert emulator.live_resources()["communicators"] == 2
    cann("jax_aclnn_emulator_check_leaks", returns=SIZE)
    assert "communicators still held: 2" in [each.message for each in emulator.violations()]
    emulator.clear_records()


def test_one_thread_one_context_and_one_stream_at_a_time(server):
    server.link()
    first, second, third = server.devices
    with fails_with(PARAMETER):
        second.queue_reduction(f32(1))
    context = create("aclrtCreateContext", 0)
    with fails_with(PARAMETER):
        first.queue_reduction(f32(1))
    cann("aclrtDestroyContext", context)
    with fails_with(RUNTIME):
        first.call("HcclAllReduce", first.memory[0], first.memory[0], ONE, FLOAT32, SUM)
    assert violations() == ["wrong_device", "wrong_context", "no_device"]

    for d in (second, first):
        cann("aclrtSetCurrentContext", default_context(d.number))
        d.queue_reduction(f32(1))
    third.do(lambda d: d.queue_reduction(f32(1)))
    assert violations() == ["one_thread_for_two_ranks"]

    def on_a_second_stream(d):
        earlier, d.stream = d.stream, create("aclrtCreateStream")
        if d.number > 0:
            cann("aclrtRecordEvent", event := create("aclrtCreateEvent"), earlier)
            cann("aclrtStreamWaitEvent", d.stream, event)
            cann("aclrtDestroyEvent", event)
        d.all_reduce(f32(1))
        cann("aclrtSynchronizeStream", earlier)
        cann("aclrtDestroyStream", earlier)

    server.each(on_a_second_stream)
    assert violations() == ["concurrent_collectives"]


def test_making_communicators_for_a_list_of_devices(server, monkeypatch):
    def free():
        cann("aclrtGetMemInfo", 1, ctypes.byref(left := SIZE()), ctypes.byref(SIZE()))
        return left.value

    for devices, expected in [((), PARAMETER), ((1, 1), PARAMETER), ((0, 3), INTERNAL)]:
        with fails_with(expected):
            server.connect(*devices)
    before = free()
    [alone] = server.connect(0)
    assert before == free()
    assert server.devices[0].do(lambda d: d.all_reduce(f32(7), comm=alone)) == 7
    assert (before - free()) // 2**20 == 401
    monkeypatch.setenv("HCCL_BUFFSIZE", "1")
    cann("jax_aclnn_emulator_set_memory", SIZE(2**35 - free() + 2**22), returns=None)
    for expected, comm in [(0, *server.connect(0)), (NO_MEMORY, *server.connect(0))]:
        assert server.statuses(lambda d, comm=comm: d.all_reduce(f32(7), comm=comm), (0,)) == [
            expected
        ]
    server.destroy(alone)
    assert free() // 2**20 == 401


def test_a_rank_that_fails_inside_the_call_for_all_devices_tells_nothing(server):
    cann("aclGetRecentErrMsg", returns=ctypes.c_char_p)
    emulator.fail_next("HcclCommInitRootInfo", 11)
    with pytest.raises(StatusError, match=f"^{INTERNAL}: None"):
        server.connect(0, 1)


def root_info():
    cann("HcclGetRootInfo", info := ctypes.create_string_buffer(4108))
    return info


def join(server, info, count, rank):
    cann("HcclCommInitRootInfo", count, info, rank, ctypes.byref(comm := POINTER()))
    server.comms.append(comm)
    return comm


def test_joining_through_a_root(server):
    info = root_info()
    early = server.devices[2].start(lambda d: join(server, info, 2, 0))
    until_called("HcclCommInitRootInfo")
    assert not early.done()
    comms = {1: server.devices[1].do(lambda d: join(server, info, 2, 1)), 2: early.result()}
    assert server.each(lambda d: d.all_reduce(f32(d.number), comm=comms[d.number]), (1, 2)) == [
        3,
        3,
    ]
    assert emulator.collectives()[0].devices == (2, 1)
    for arguments in [(info, 1, 0), (ctypes.create_string_buffer(4108), 1, 0), (root_info(), 2, 2)]:
        with fails_with(PARAMETER):
            join(server, *arguments)
    assert violations() == ["use_after_destroy", "unknown_handle"]


@pytest.mark.parametrize("place", [lambda d: (2, 0), lambda d: (2 + d.number, d.number)])
def test_joining_with_the_same_rank_or_another_count(server, place):
    info = root_info()
    assert server.statuses(lambda d: join(server, info, *place(d)), (0, 1)) == [PARAMETER] * 2
    assert violations() == ["collective_mismatch"]


def test_joining_alone(server):
    lose_patience()
    with fails_with(TIMEOUT):
        join(server, root_info(), 2, 0)
    assert violations() == ["missing_rank"]


def capture_two_sums(d):
    """The graph sums a number over the ranks, copies the sum, and sums the copies."""
    x, total, copy = (d.put(f32(d.number)) for _ in range(3))

    def work():
        d.call("HcclAllReduce", x, total, ONE, FLOAT32, SUM)
        cann("aclrtMemcpyAsync", copy, SIZE(4), total, SIZE(4), 3, d.stream)
        d.call("HcclAllReduce", copy, copy, ONE, FLOAT32, SUM)

    return d.capture(work), x, copy


def replay(d, captured):
    graph, _, copy = captured[d.number]
    cann("aclmdlRIExecuteAsync", graph, d.stream)
    return d.get(copy, f32(0))


def destroy_graphs(server, *captures):
    for captured in captures:
        server.each(lambda d, captured=captured: cann("aclmdlRIDestroy", captured[d.number][0]))


def test_captured_collectives_run_at_each_replay(server):
    captured = server.each(capture_two_sums)
    assert emulator.collectives() == []
    assert server.each(lambda d: replay(d, captured)) == [9] * 3
    assert server.each(lambda d: d.all_reduce(f32(1))) == [3] * 3
    cann("jax_aclnn_emulator_write", captured[0][1], f32(10).tobytes(), SIZE(4))
    assert server.each(lambda d: replay(d, captured)) == [39] * 3
    assert len(emulator.collectives()) == 3 * 5
    server.destroy(server.comms[0])
    assert violations() == ["graph_outlives_communicator"]
    assert server.statuses(lambda d: replay(d, captured), (0,)) == [REPLAY_FAILED]
    assert set(violations()) == {"use_after_destroy"}
    destroy_graphs(server, captured)


@pytest.mark.parametrize(("release", "left"), [(b"8.5.0", 6), (b"9.0.0", 0)])
def test_what_a_captured_collective_takes_goes_with_its_graph_from_cann_9(server, release, left):
    cann("jax_aclnn_emulator_set_release", release)
    captured = server.each(capture_two_sums)
    assert emulator.live_resources()["captured_collectives"] == 6
    destroy_graphs(server, captured)
    assert emulator.live_resources().get("captured_collectives", 0) == left


def test_a_fault_ends_a_replay_and_an_abort_does_not_end_those_that_wait_for_it(server):
    def capture(d):
        gone = create("aclrtMalloc", SIZE(4), 0)
        x = d.put(f32(1))

        def work():
            cann("aclrtMemsetAsync", x if d.number else gone, SIZE(4), 0, SIZE(4), d.stream)
            d.call("HcclAllReduce", x, x, ONE, FLOAT32, SUM)

        graph = d.capture(work)
        cann("aclrtFree", gone)
        return graph, x

    captured = server.each(capture)
    server.each(lambda d: cann("aclmdlRIExecuteAsync", captured[d.number][0], d.stream))
    assert server.statuses(Device.wait, (0,)) == [REPLAY_FAILED]
    assert violations() == ["use_after_free"]
    stuck = server.devices[1].start(Device.wait)
    until_called("aclrtSynchronizeStream")
    assert not stuck.done()
    cann("aclrtSetCurrentContext", default_context(1))
    cann("aclrtStreamAbort", server.devices[1].stream)
    assert status(stuck) == ABORTED
    cann("aclrtMemcpy", captured[1][1], SIZE(4), b"abcd", SIZE(4), 1)
    with fails_with(107037):
        cann("aclmdlRIDestroy", captured[1][0])
    assert violations() == ["use_after_abort"] * 2
    cann("aclrtSetCurrentContext", default_context(0))
    server.is_beyond_repair = True


@pytest.mark.parametrize("other", ["another capture", "no graph"])
def test_every_rank_must_replay_the_same_capture(server, other):
    first, second = server.each(capture_two_sums), server.each(capture_two_sums)

    def run(d):
        if d.number < 2 or other == "another capture":
            return replay(d, first if d.number < 2 else second)
        return d.all_reduce(f32(1))

    assert 0 not in server.statuses(run)
    assert violations() == ["collective_mismatch"]
    destroy_graphs(server, first, second)


def test_patience_is_part_of_the_configuration():
    read = functools.partial(cann, "jax_aclnn_emulator_configuration", returns=ctypes.c_char_p)
    with emulator.configured(patience_ms=5):
        assert b'"patience_ms":5,' in read()
    assert b'"patience_ms":120000,' in read()
    with pytest.raises(ValueError, match="patience_ms"), emulator.configured(patience_ms=-1):
        pass


def test_slices_of_any_size_are_exchanged_and_the_gaps_stay(server):
    def exchange(d, extra=0):
        """Each sends as many elements as its number, to every rank."""
        sent, received = d.put(f32(*range(10 * d.number, 10 * d.number + 6))), d.put(f32(*[-1] * 6))
        lists = [d.number] * 3, [0, 2, 4], [0, 1, 2 + extra], [0, 4, 0]
        counts, offsets, *theirs = ((SIZE * 3)(*each) for each in lists)
        d.call("HcclAlltoAllV", sent, counts, offsets, FLOAT32, received, *theirs, FLOAT32)
        return d.get(received, f32(*[0] * 6)).tolist()

    expected = [[20 + 2 * rank, 21 + 2 * rank, -1, -1, 10 + 2 * rank, -1] for rank in range(3)]
    assert server.each(exchange) == expected
    assert server.statuses(lambda d: exchange(d, extra=3), [0]) == [PARAMETER]
    assert violations() == ["overlap"]


def test_a_copy_between_devices_needs_access_both_ways(server):
    first, second, _ = server.devices
    source, target = first.do(lambda d: d.put(f32(7))), second.do(lambda d: d.put(f32(0)))

    def copy(d):
        cann("aclrtMemcpyAsync", target, SIZE(4), source, SIZE(4), 3, d.stream)
        return d.get(target, f32(0)).tolist()

    first.do(lambda _: cann("aclrtDeviceEnablePeerAccess", 1, 0))
    assert status(first.start(copy)) == FAULT and violations() == ["wrong_device"]
    assert status(second.start(lambda _: cann("aclrtDeviceEnablePeerAccess", 1, 0))) == 100000
    second.do(lambda _: cann("aclrtDeviceEnablePeerAccess", 0, 0))
    assert first.do(copy) == [7]
