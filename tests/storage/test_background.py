import threading

import pytest

from durax import background


def test_a_pool_of_one_thread_works_in_order_and_outlives_an_error():
    done = []
    with background.Pool("test") as pool:
        failed = pool.submit(int, "no number")
        for number in range(100):
            pool.submit(done.append, number)
    assert isinstance(failed.exception(), ValueError) and done == list(range(100))


def test_a_parallel_map_runs_its_items_at_once_and_keeps_their_order():
    together = threading.Barrier(4, timeout=60)
    assert background.parallel_map(lambda n: (together.wait(), n)[1], range(8), 4) == [*range(8)]


def test_an_error_ends_a_parallel_map():
    with pytest.raises(ZeroDivisionError):
        background.parallel_map(lambda n: 1 / n, range(100))


def test_a_shutdown_can_cancel_what_has_not_begun():
    pool, begun, go = background.Pool("test"), threading.Event(), threading.Event()
    first, second = pool.submit(lambda: (begun.set(), go.wait())), pool.submit(print)
    begun.wait()
    pool.shutdown(wait=False, cancel_futures=True)
    go.set()
    assert first.result(60) and second.cancelled()
