import threading

from durax import storage
from durax.logging.batching import BatchQueue


def test_a_full_queue_drops_new_items_with_one_warning(caplog):
    delivered, gate = [], threading.Event()
    queue = BatchQueue("send", lambda items: gate.wait() and delivered.extend(items), capacity=3)
    assert [queue.put(item) for item in range(5)] == [True, True, True, False, False]
    gate.set()
    assert queue.close(60)
    assert delivered == [0, 1, 2]
    assert len(caplog.messages) == 1


def test_a_missed_deadline_is_not_waited_out_again():
    gate = threading.Event()
    queue = BatchQueue("send", lambda items: gate.wait())
    queue.put(1)
    assert not queue.flush(0.01)
    opener = threading.Timer(30, gate.set)
    opener.start()
    assert not queue.close(60)
    opener.cancel()
    gate.set()


def test_a_flush_does_not_wait_for_the_interval():
    delivered = []
    queue = BatchQueue("send", delivered.append, interval=lambda: 1_000)
    for item in range(3):
        queue.put(item)
        assert queue.flush(60)
    queue.close()
    assert delivered == [[0], [1], [2]]


def test_a_batch_outlasts_the_retry_limit_of_whoever_made_the_queue():
    faults, delivered = [ConnectionError("away")] * 2, []

    def send(items):
        if faults:
            raise faults.pop()
        delivered.extend(items)

    with storage.retry_limit(0):
        queue = BatchQueue("send", send)
    queue.put(1)
    assert queue.close(60) and delivered == [1]
