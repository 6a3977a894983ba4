"""The emulator's capture and replay."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from calling import POINTER, SIZE, Call, Out, cann, f32, fails_with, unwritten

from jax_aclnn.testing import emulator

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
TO_DEVICE, TO_HOST = 1, 2
FOUR = SIZE(4)


def create(function, *arguments):
    handle = POINTER()
    cann(function, ctypes.byref(handle), *arguments)
    return handle


def violations():
    kinds = [violation.kind for violation in emulator.violations()]
    cann("jax_aclnn_emulator_clear_records", returns=None)
    return kinds


def on_another_thread(action):
    with ThreadPoolExecutor(1, initializer=cann, initargs=("aclrtSetDevice", 0)) as pool:
        try:
            pool.submit(action).result()
        finally:
            pool.submit(cann, "aclrtResetDevice", 0).result()


class Capture(Call):
    def __init__(self):
        super().__init__()
        self.stream = create("aclrtCreateStream")
        self.callback(cann, "aclrtDestroyStream", self.stream)
        self.memory = self.allocate(4)

    def begin(self, mode=THREAD_LOCAL):
        cann("aclmdlRICaptureBegin", self.stream, mode)

    def end(self):
        graph = POINTER()
        cann("aclmdlRICaptureEnd", self.stream, ctypes.byref(graph))
        return graph

    def launch(self, kernel, *values):
        size, executor = self.plan(kernel, values)
        cann(kernel, self.allocate(size.value), size, executor, self.stream)

    def fill(self, memory):
        cann("aclrtMemsetAsync", memory, FOUR, 0, FOUR, self.stream)

    def replay(self, graph):
        cann("aclmdlRIExecuteAsync", graph, self.stream)

    def wait(self):
        cann("aclrtSynchronizeStream", self.stream)


@pytest.fixture
def c(device):
    with Capture() as capture:
        yield capture
    assert violations() == []


def test_kernels_run_only_in_replays_and_outputs_are_poisoned(c):
    c.begin()
    c.launch("aclnnLeakyRelu", f32(-2, 3), 0.5, Out((2,)))
    c.launch("aclnnSplitWithSize", f32(), [0], 0, [Out((1,))])  # writes nothing
    graph = c.end()
    c.wait()
    assert not emulator.launches() and not any(out.any() for out in c.results())
    for count in 1, 2:
        for _, memory, size in c.outputs:
            cann("aclrtMemset", memory, SIZE(size), 0, SIZE(size))
        c.replay(graph)
        c.wait()
        result, untouched = c.results()
        assert result.tolist() == [-1, 3] and unwritten(untouched)
        assert len(emulator.launches()) == 2 * count
        calls = emulator.call_counts()
        assert (calls["aclnnLeakyRelu"], calls["aclmdlRIExecuteAsync"]) == (1, count)
    assert emulator.live_resources()["graphs"] == 1
    cann("aclmdlRIDestroy", graph)


def test_copies_read_pinned_memory_at_each_replay(c):
    source, target = create("aclrtMallocHost", FOUR), create("aclrtMallocHost", FOUR)
    c.begin()
    cann("aclrtMemcpyAsync", c.memory, FOUR, source, FOUR, TO_DEVICE, c.stream)
    cann("aclrtMemcpyAsync", target, FOUR, c.memory, FOUR, TO_HOST, c.stream)
    graph = c.end()
    for data in b"abcd", b"efgh":
        ctypes.memmove(source, data, 4)
        c.replay(graph)
        assert ctypes.string_at(target, 4) == b"\xff" * 4
        c.wait()
        assert ctypes.string_at(target, 4) == data
    cann("aclmdlRIDestroy", graph)
    cann("aclrtFreeHost", source)
    cann("aclrtFreeHost", target)


@pytest.mark.parametrize("where", ["", "Host"])
def test_replay_of_freed_memory(c, where):
    c.begin(GLOBAL)
    memory = create(f"aclrtMalloc{where}", FOUR, 0)
    c.fill(memory)
    cann(f"aclrtFree{where}", memory)
    graph = c.end()
    c.replay(graph)
    with fails_with(507011):
        c.wait()
    assert violations() == ["use_after_free"]
    cann("aclmdlRIDestroy", graph)


def test_only_a_wait_for_the_stream_or_the_device_reports_a_fault_and_only_once(c):
    event, spare = create("aclrtCreateEvent"), create("aclrtMalloc", FOUR, 0)
    emulator.fault_next("aclnnLeakyRelu")
    c.launch("aclnnLeakyRelu", f32(1), 0.5, Out((1,)))
    cann("aclrtRecordEvent", event, c.stream)
    cann("aclrtSynchronizeEvent", event)
    with fails_with(507015):
        cann("aclrtFreeWithDevSync", spare)
    c.wait()
    cann("aclrtFree", spare)
    cann("aclrtDestroyEvent", event)


@pytest.mark.parametrize(
    ("asked", "taken"), [(2**20 - 32, 2**20), (2**20, 2**21), (2**22, 6 * 2**20)]
)
def test_large_allocations_take_whole_pages(c, asked, taken):
    def free():
        cann("aclrtGetMemInfo", 1, ctypes.byref(left := SIZE()), ctypes.byref(SIZE()))
        return left.value

    before = free()
    c.allocate(asked)
    assert before - free() == taken


def memset(c):
    cann("aclrtMemset", c.memory, FOUR, 0, FOUR)


def memcpy(c):
    cann("aclrtMemcpy", c.memory, FOUR, b"abcd", FOUR, TO_DEVICE)


def query(c):
    cann("aclrtStreamQuery", c.stream, ctypes.byref(ctypes.c_int()))


def wait_for_event(c):
    event = create("aclrtCreateEventExWithFlag", 1)
    c.callback(cann, "aclrtDestroyEvent", event)
    cann("aclrtRecordEvent", event, c.stream)
    cann("aclrtSynchronizeEvent", event)


@pytest.mark.parametrize(
    ("mode", "action", "status"),
    [
        (RELAXED, Capture.wait, 107027),
        (RELAXED, lambda c: on_another_thread(lambda: query(c)), 107027),
        (RELAXED, lambda c: cann("aclrtFreeWithDevSync", c.memory), 107027),
        (RELAXED, lambda c: cann("aclrtDestroyStream", c.stream), 107027),
        (RELAXED, wait_for_event, 107028),
        (RELAXED, lambda c: cann("aclrtSynchronizeStream", None), 107031),
        (THREAD_LOCAL, memset, 107030),
        (GLOBAL, memcpy, 107030),
        (GLOBAL, lambda c: on_another_thread(lambda: memcpy(c)), 107030),
    ],
)
def test_what_invalidates_a_capture(c, mode, action, status):
    c.begin(mode)
    with fails_with(status):
        action(c)
    with fails_with(507903):
        c.fill(c.memory)
    with fails_with(507903):
        c.end()
    assert violations() == ["illegal_in_capture"]
    c.wait()


def test_relaxed_mode_allows_only_the_capturing_threads_copies(c):
    c.begin(RELAXED)
    memcpy(c)
    assert violations() == []
    on_another_thread(lambda: memcpy(c))
    assert violations() == ["illegal_in_capture"]
    cann("aclmdlRIDestroy", c.end())


def test_begin_and_end_must_match(c):
    with fails_with(107000):
        cann("aclmdlRICaptureBegin", None, GLOBAL)
    with fails_with(107029):
        c.end()
    c.begin()
    with fails_with(107027):
        c.begin()
    with fails_with(107038):
        on_another_thread(c.end)
    assert len(violations()) == 4


def test_an_injected_failure_ends_the_capture(c):
    c.begin()
    cann("jax_aclnn_emulator_fail_next", b"aclmdlRICaptureEnd", 507000, returns=None)
    with fails_with(507000):
        c.end()
    c.wait()


def test_graphs_use_up_streams(c):
    graphs = []
    with fails_with(207008):
        for _ in range(2000):
            c.begin()
            graphs.append(c.end())
    assert len(graphs) == 1983
    cann("aclmdlRIDestroy", graphs.pop())
    c.begin()
    for _ in range(2016):
        c.fill(c.memory)
    with fails_with(207008):
        c.fill(c.memory)
    with fails_with(507903):
        c.end()
    for graph in graphs:
        cann("aclmdlRIDestroy", graph)


def test_destruction(c):
    c.begin()
    graph = c.end()
    c.replay(graph)
    cann("aclmdlRIDestroy", graph)
    with fails_with(107000):
        c.replay(graph)
    with fails_with(107000):
        cann("aclmdlRIDestroy", graph)
    assert violations() == ["missing_synchronisation", "use_after_destroy", "double_destroy"]


class Fork:
    """A second stream beside that of a `Capture`."""

    def __init__(self, c):
        self.main, self.side = c.stream, create("aclrtCreateStream")
        self.event = create("aclrtCreateEventExWithFlag", 1)
        c.callback(cann, "aclrtDestroyStream", self.side)
        c.callback(cann, "aclrtDestroyEvent", self.event)
        self.first, self.second, self.third = c.memory, c.allocate(4), c.allocate(4)

    def order(self, earlier, later):
        cann("aclrtRecordEvent", self.event, earlier)
        cann("aclrtStreamWaitEvent", later, self.event)

    def copy(self, stream, target, source):
        cann("aclrtMemcpyAsync", target, FOUR, source, FOUR, 3, stream)


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize(
    ("mistake", "expected"),
    [("none", []), ("early start", ["race"]), ("early read", ["race"]), ("early reuse", ["race"])],
)
def test_a_missing_wait_between_two_streams_is_always_recorded(c, is_captured, mistake, expected):
    f = Fork(c)
    if is_captured:
        c.begin()
    f.order(f.main, f.side)
    c.fill(f.first)
    if mistake != "early start":
        f.order(f.main, f.side)
    f.copy(f.side, f.second, f.first)
    f.copy(f.main, f.third, f.second if mistake == "early read" else f.first)
    if mistake == "early reuse":
        c.fill(f.first)
    f.order(f.side, f.main)
    f.copy(f.main, f.first, f.second)
    if is_captured:
        c.replay(graph := c.end())
        c.callback(cann, "aclmdlRIDestroy", graph)
    c.wait()
    assert violations() == expected


@pytest.mark.parametrize("has_waited", [False, True])
def test_only_a_wait_of_the_host_settles_work_that_has_run(c, has_waited):
    f, status = Fork(c), ctypes.c_int()
    f.copy(f.side, f.second, f.first)
    cann("aclrtStreamQuery", f.side, ctypes.byref(status))
    f.copy(f.side, f.third, f.third)
    cann("aclrtStreamQuery", f.side, ctypes.byref(status))  # which runs only the first copy
    if has_waited:
        cann("aclrtSynchronizeStream", f.side)
    c.fill(f.first)
    assert violations() == ([] if has_waited else ["race"])
    cann("aclrtSynchronizeStream", f.side)
    c.wait()


def test_a_capture_takes_only_flagged_events_and_ends_only_when_joined(c):
    f, plain = Fork(c), create("aclrtCreateEvent")
    c.callback(cann, "aclrtDestroyEvent", plain)
    c.begin()
    with fails_with(207000):
        cann("aclrtRecordEvent", plain, f.main)
    f.order(f.main, f.side)
    f.order(f.side, f.main)
    f.copy(f.side, f.second, f.first)
    with fails_with(107025):
        c.end()
    assert violations() == ["illegal_in_capture"]
    cann("aclrtSynchronizeStream", f.side)
