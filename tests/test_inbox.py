"""Calls into an event loop arrive once and in order, whichever threads make them."""

import asyncio
import threading

from client.inbox import Inbox


def test_letters_that_arrive_together_wake_the_loop_once(monkeypatch):
    async def main():
        loop, received, wakes = asyncio.get_running_loop(), [], []
        wake = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda call: wakes.append(wake(call)))
        for number, inbox in enumerate([Inbox.of_running_loop() for _ in range(16)]):
            inbox.post(received.append, number)
        await asyncio.sleep(0)
        assert (received, len(wakes)) == (list(range(16)), 1)

    asyncio.run(main())


def test_no_letter_is_left_behind_by_threads_that_race():
    async def main():
        inbox, queues = Inbox.of_running_loop(), [asyncio.Queue() for _ in range(3)]

        def write(queue):
            for number in range(20_000):
                inbox.post(queue.put_nowait, number)

        for queue in queues:
            threading.Thread(target=write, args=(queue,)).start()
        for queue in queues:
            assert [await queue.get() for _ in range(20_000)] == list(range(20_000))

    asyncio.run(asyncio.wait_for(main(), 60))
