"""Values posted to an event loop arrive once and in order, whichever threads post them."""

import asyncio
import threading
import weakref

from client.outputs.inbox import Inboxes


def test_values_that_arrive_together_wake_the_loop_once(monkeypatch):
    async def main():
        loop, inboxes, queue, wakes = asyncio.get_running_loop(), Inboxes(), asyncio.Queue(), []
        wake = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda call: wakes.append(wake(call)))
        for number, inbox in enumerate([inboxes.of_running_loop() for _ in range(16)]):
            inbox.post(queue, number)
        await asyncio.sleep(0)
        assert ([queue.get_nowait() for _ in range(16)], len(wakes)) == (list(range(16)), 1)

    asyncio.run(main())


def test_no_value_is_left_behind_by_threads_that_race():
    async def main():
        inbox, queues = Inboxes().of_running_loop(), [asyncio.Queue() for _ in range(3)]

        def write(queue):
            for number in range(20_000):
                inbox.post(queue, number)

        for queue in queues:
            threading.Thread(target=write, args=(queue,)).start()
        for queue in queues:
            assert [await queue.get() for _ in range(20_000)] == list(range(20_000))

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_value_to_a_closed_loop_is_not_kept():
    async def main():
        return Inboxes().of_running_loop(), asyncio.Queue()

    (inbox, queue), value = asyncio.run(main()), set()
    inbox.post(queue, value)
    kept = weakref.ref(value)
    del value
    assert kept() is None
