"""The emulator's HCCL between this process, which is rank 0, and two others."""

import ctypes
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from calling import POINTER, SIZE, StatusError, cann, f32
from test_hccl import (
    FLOAT32,
    PARAMETER,
    RECEIVE,
    SEND,
    STREAM_TIMEOUT,
    Device,
    Item,
    root_info,
    status,
    violations,
)

from jax_aclnn._native import library
from jax_aclnn.testing import emulator

pytestmark = pytest.mark.long

_own = {}


def on_own_device(action, *arguments):
    return _own["device"].do(lambda device: action(device, *arguments))


def start_afresh(rank):
    if rank:
        emulator.reset()
        library.load("emulator").aclInit(None)
    _own["device"] = Device(0)
    _own["device"].rank = rank


def join(device, info, count=3, rank=None):
    rank = device.rank if rank is None else rank
    cann("HcclCommInitRootInfo", count, info, rank, ctypes.byref(comm := POINTER()))
    device.comm = comm


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Job:
    def __init__(self, others):
        self.others = others
        start_afresh(0)
        for rank, other in enumerate(others, 1):
            other.submit(start_afresh, rank).result()

    def start(self, action, *arguments, ranks=(0, 1, 2)):
        return [
            self.others[rank - 1].submit(on_own_device, action, *arguments)
            if rank
            else _own["device"].start(lambda device: action(device, *arguments))
            for rank in ranks
        ]

    def each(self, action, *arguments, **ranks):
        return [future.result() for future in self.start(action, *arguments, **ranks)]

    def statuses(self, action, *arguments, **ranks):
        return list(map(status, self.start(action, *arguments, **ranks)))

    def connect(self):
        self.each(join, root_info().raw)
        self.each(sum_of_ranks)
        return self


@pytest.fixture(scope="module")
def others():
    with new_process() as first, new_process() as second:
        yield first, second


@pytest.fixture
def job(others):
    yield Job(others)
    emulator.reset()


def sum_of_ranks(device, count=1):
    return device.all_reduce(np.full(count, device.rank + 1, np.float32))[-1]


def recorded(device):
    return violations()


def exchange_in_every_way(device):
    x = np.arange(6, dtype=np.float32) + 10 * device.rank
    sent, received = device.put(x), device.put(room := np.zeros(18, np.float32))
    answers = []
    for function, arguments, count in [
        ("HcclAllGather", (sent, received, SIZE(6), FLOAT32), 18),
        ("HcclReduceScatter", (sent, received, SIZE(2), FLOAT32, 0), 2),
        ("HcclAlltoAll", (sent, SIZE(2), FLOAT32, received, SIZE(2), FLOAT32), 6),
    ]:
        device.call(function, *arguments)
        answers.append(device.get(received, room)[:count])
    after, before = (device.rank + 1) % 3, (device.rank - 1) % 3
    device.transfer(
        Item(SEND, sent, 6, FLOAT32, after), Item(RECEIVE, received, 6, FLOAT32, before)
    )
    return *answers, device.get(received, room)[:6]


def test_every_collective(job):
    x = np.arange(6) + 10 * np.arange(3)[:, None]
    for rank, answers in enumerate(job.connect().each(exchange_in_every_way)):
        share = x[:, 2 * rank : 2 * rank + 2]
        for answer, expected in zip(answers, (x, share.sum(0), share, x[rank - 1]), strict=True):
            np.testing.assert_array_equal(answer, expected.ravel())
    assert job.each(sum_of_ranks, 2**20) == [6] * 3  # more than a socket holds
    assert emulator.collectives()[0].devices == (0, -1, -1)
    assert job.each(recorded) == [[]] * 3


def queue_sum(device):
    device.result = device.queue_reduction(f32(device.rank + 1))


def peek(device):
    return device.peek(device.result, f32(0)).item()


def test_a_rank_that_never_waits_still_takes_part_and_has_no_result(job):
    job.connect().each(queue_sum, ranks=(1, 2))
    assert job.each(sum_of_ranks, ranks=[0]) == [6]
    assert np.isnan(job.each(peek, ranks=(1, 2))).all()
    job.each(Device.wait)
    assert job.each(peek, ranks=(1, 2)) == [6, 6]


def sum_of_own_length(device):
    sum_of_ranks(device, 2 + (device.rank == 2))


def sum_in_own_mode(device):
    cann("HcclSetConfig", 0, int(device.rank == 2))
    sum_of_ranks(device)


def capture_twice(device):
    memory = device.result = device.put(f32(1))
    arguments = memory, memory, SIZE(1), FLOAT32, 0
    device.graphs = [
        device.capture(lambda: device.call("HcclAllReduce", *arguments)) for _ in range(2)
    ]


def replay(device, odd_rank=None):
    cann("aclmdlRIExecuteAsync", device.graphs[device.rank == odd_rank], device.stream)
    return device.get(device.result, f32(0)).item()


def replay_own_graph(device):
    capture_twice(device)
    replay(device, odd_rank=2)


@pytest.mark.parametrize("action", [sum_of_own_length, sum_in_own_mode, replay_own_graph])
def test_ranks_that_disagree(job, action):
    assert all(job.connect().statuses(action))
    assert {kind for kinds in job.each(recorded) for kind in kinds} == {"collective_mismatch"}


def test_replays(job):
    job.connect().each(capture_twice)
    assert [job.each(replay) for _ in range(2)] == [[3] * 3, [9] * 3]


def test_joining_with_the_same_rank(job):
    assert job.statuses(join, root_info().raw, 3, 1, ranks=(1, 2)) == [PARAMETER] * 2
    assert violations() == ["collective_mismatch"]


def test_a_root_serves_once(job):
    job.each(join, info := root_info().raw)
    assert job.statuses(join, info, ranks=[1]) == [PARAMETER]


def pid(device):
    return os.getpid()


def test_a_process_that_dies_only_never_arrives(others):
    with new_process() as mortal:
        job = Job((others[0], mortal)).connect()
        [number] = job.each(pid, ranks=[2])
        os.kill(number, signal.SIGKILL)
    job.each(queue_sum, ranks=[1])
    cann("jax_aclnn_emulator_set_patience", 1000, returns=None)
    with pytest.raises(StatusError, match=f"^{STREAM_TIMEOUT}: .*device 0 of pid {number}"):
        job.each(sum_of_ranks, ranks=[0])
    assert violations() == ["missing_rank"]
    emulator.reset()
