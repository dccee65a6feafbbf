"""Run the phases of many steps on several threads, with a barrier after each phase.

A phase has a fixed number of tasks. Each thread starts with its own task, whose data is in its cache, and then takes
any that no other thread has claimed. So the result does not depend on timing, and a thread that the operating system
has not yet started delays nothing. A phase lasts microseconds, far less than waking a thread takes, so a waiting thread
first polls, and sleeps only after `MAX_POLL_COUNT` polls.

A thread that is preempted inside a task stalls all others. That recurs while there are more threads than free cores, so
after each such stall one thread backs off, and the others take its tasks.
"""

import threading
import time

import numpy as np

from schuss import parallel
from schuss.backends.cpu.compilation import lazy_kernel, register_inline
from schuss.backends.cpu.intrinsics import load_acquire, store_release
from schuss.data.blocks import Array
from schuss.network.kernels.arguments import BACKPROPAGATE_SNAPSHOT, MULTIPLY_INPUTS, TASK_STRIDE, Job, allocate_aligned
from schuss.network.kernels.gradients import process_parameters
from schuss.network.kernels.processor import (
    FLUSH_SUBNORMALS,
    get_float_control,
    increment_if_equal,
    pause_processor,
    set_float_control,
)
from schuss.network.kernels.propagation import multiply_inputs, propagate_rows

MAX_POLL_COUNT = 10_000
"""About 0.2 ms on x86."""

SLEEP_SECONDS = 1e-5
BACKOFF_SECONDS = 0.02

MIN_STALL_SECONDS = 1e-3
MIN_WORK_PER_SECOND = 5e9
"""A wait is a stall if it exceeds `MIN_STALL_SECONDS` by the time of a batch's forward pass at this speed."""

MAX_CALL_WORK = 2e9
"""Multiplications in one call of the kernel: some hundredths of a second, since Ctrl-C waits for it."""

register_inline(propagate_rows)
register_inline(process_parameters)


@register_inline
def _wait_for_phase(progress: Array, task_count: int, phase: int) -> bool:
    """Return True once every task has finished ``phase``, or False after `MAX_POLL_COUNT` polls."""
    task = 0
    for _ in range(MAX_POLL_COUNT):
        while load_acquire(progress, task * TASK_STRIDE) >= 2 * phase + 2:
            task += 1
            if task == task_count:
                return True
        pause_processor()
    return False


@lazy_kernel
def _phases_kernel(job: Job, progress: Array, thread_index: int, phase: int, stop_phase: int) -> int:
    """Take part in the phases up to ``stop_phase``, and return the first that is not known to have finished.

    A task's counter in ``progress`` is ``2 * phase`` before that phase, and 1 more once a thread has claimed it.
    """
    float_control = get_float_control()
    set_float_control(float_control | FLUSH_SUBNORMALS)
    program = job.steps.program
    task_count = len(job.workspace.totals)
    while phase < stop_phase:
        batch_index = phase // len(program)
        operation = program[phase % len(program)]
        for distance in range(task_count):
            task = (thread_index + distance) % task_count
            counter = task * TASK_STRIDE
            if load_acquire(progress, counter) == 2 * phase and increment_if_equal(progress, counter, 2 * phase):
                if operation <= BACKPROPAGATE_SNAPSHOT:
                    propagate_rows(job, operation, task, batch_index)
                elif operation == MULTIPLY_INPUTS:
                    multiply_inputs(job, task, batch_index)
                else:
                    process_parameters(job, operation, task, batch_index)
                store_release(progress, counter, 2 * phase + 2)
        if not _wait_for_phase(progress, task_count, phase):
            break
        phase += 1
    set_float_control(float_control)
    return phase


def run_job(job: Job, batch_count: int, batch_work: float) -> None:
    """Run ``batch_count`` batches of about ``batch_work`` multiplications each, with a thread for each task."""
    kernel = _phases_kernel(job.state.params.dtype.name)
    task_count = len(job.workspace.totals)
    phase_count = batch_count * len(job.steps.program)
    phases_per_call = max(1, int(MAX_CALL_WORK / batch_work))
    progress = allocate_aligned((task_count * TASK_STRIDE,), np.dtype(np.int64))
    stall_seconds = MIN_STALL_SECONDS + batch_work / MIN_WORK_PER_SECOND
    backoff_threads: dict[int, int] = {}  # for each stalled phase, the one thread that backs off
    is_over = threading.Event()

    def run_thread(thread_index: int) -> None:
        phase = 0
        wait_start = time.perf_counter()
        while phase < phase_count and not is_over.is_set():
            first_phase = phase
            stop_phase = min(phase + phases_per_call, phase_count)
            phase = kernel(job, progress, thread_index, phase, stop_phase)
            if phase > first_phase:
                wait_start = time.perf_counter()
            if phase < stop_phase:
                is_stalled = time.perf_counter() - wait_start > stall_seconds
                backs_off = is_stalled and backoff_threads.setdefault(phase, thread_index) == thread_index
                is_over.wait(BACKOFF_SECONDS if backs_off else SLEEP_SECONDS)
        is_over.set()

    futures = []
    try:
        for thread_index in range(1, task_count):
            futures.append(parallel.submit(run_thread, thread_index))
        run_thread(0)
    finally:
        is_over.set()
        parallel.cancel_or_wait(futures)
