"""The helpers of the thread pool keep the order of results, bound their concurrency, and leave no call running."""

import threading
import time

import pytest

from schuss.parallel import parallel_imap, parallel_map


class SlowSquare:
    """A function that records how many of its calls run at once."""

    def __init__(self):
        self.lock = threading.Lock()
        self.running_count = 0
        self.max_running_count = 0

    def __call__(self, value):
        with self.lock:
            self.running_count += 1
            self.max_running_count = max(self.max_running_count, self.running_count)
        time.sleep(0.001 * (1 + value % 3))
        with self.lock:
            self.running_count -= 1
        return value * value


@pytest.mark.parametrize("thread_count", [1, 2, 4, 16])
@pytest.mark.parametrize("item_count", [0, 1, 40])
@pytest.mark.parametrize("map_items", [parallel_map, parallel_imap])
def test_results_are_in_order(map_items, item_count, thread_count):
    square = SlowSquare()
    assert list(map_items(square, range(item_count), thread_count)) == [value**2 for value in range(item_count)]
    assert square.max_running_count <= thread_count


@pytest.mark.parametrize("map_items", [parallel_map, parallel_imap])
def test_exception_reaches_caller(map_items):
    with pytest.raises(ZeroDivisionError):
        list(map_items(lambda value: 1 // (value - 7), range(20), 4))


def test_closed_imap_has_read_few_items_and_runs_no_call():
    square = SlowSquare()
    items = iter(range(100))
    results = parallel_imap(square, items, 4)
    assert next(results) == 0
    results.close()
    assert square.running_count == 0
    assert next(items) == 5
