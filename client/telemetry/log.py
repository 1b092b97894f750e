"""The `lockstep` logger, and the queue that keeps a blocked handler (an unread stderr) from blocking the server.

A filter diverts each record to the queue, and a listener thread passes it to the same logger again. So the handlers
and levels of a program that embeds the engine apply as usual. Child processes send their lines to the client.

Debug lines, and those marked `is_routine`, are as many as callers like. They have their own places in the queue, so
that they never take those of a fault's lines.
"""

import asyncio
import atexit
import logging
import os
import queue
import threading
from logging.handlers import QueueHandler, QueueListener
from typing import Any

MAX_QUEUED_RECORDS = 1000
MAX_ROUTINE_RECORDS = 4000
_FLUSH_TIMEOUT_S = 2.0
_THREAD_NAME = "lockstep-log"

log = logging.getLogger("lockstep")
access_log = log.getChild("access")  # a line for each HTTP request
stats_log = log.getChild("stats")  # the line of statistics
_LOGGERS = {each.name: each for each in (log, access_log, stats_log)}


def origin(**fields: object) -> dict[str, object]:
    """Return a record's `extra`: its `process` and `pid` if that is not this one, and its `ranks` and `incident`."""
    return {"origin": {name: value for name, value in fields.items() if value}}


def _is_routine(record: logging.LogRecord) -> bool:
    return record.levelno <= logging.DEBUG or hasattr(record, "is_routine")


class _Listener(QueueListener):
    def handle(self, record: Any) -> None:
        try:
            if callable(record):  # marks a position in the queue
                record()
            else:
                log_queue.note_taken(record)
                _LOGGERS.get(record.name, logging.root).handle(record)
        except Exception:  # a handler's error must not end the thread
            log_queue.handleError(record)


class _LogQueue(QueueHandler):
    """A bounded queue that drops new records while it is full, and later logs how many."""

    def __init__(self) -> None:
        self._records: queue.SimpleQueue[Any] = queue.SimpleQueue()
        super().__init__(self._records)
        self.may_block_main_thread = True  # false in a server, whose main thread runs a reactor
        self._is_started = False
        self._num_dropped = 0
        self._num_queued = {False: 0, True: 0}  # by whether they are routine

    def start(self) -> None:
        """Start the listener, unless it runs. Until then, records are written directly."""
        with self.lock:  # type: ignore[union-attr]
            if not self._is_started:
                (listener := _Listener(self._records)).start()
                listener._thread.name = _THREAD_NAME  # type: ignore[union-attr]
                self._is_started = True

    def divert(self, record: logging.LogRecord) -> bool:
        """As a logging filter, queue the record. A main thread with no event loop holds up nobody, and writes it."""
        thread = threading.current_thread()
        may_block = self.may_block_main_thread and thread is threading.main_thread() and not asyncio._get_running_loop()
        if may_block or not self._is_started or thread.name == _THREAD_NAME:
            return True
        self.handle(record)
        return False

    def emit(self, record: logging.LogRecord) -> None:
        """Queue the record. Its arguments are rendered now, as they may change; a lazy message only when written."""
        if record.args:
            record.msg, record.args = record.getMessage(), None
        is_routine = _is_routine(record)
        if self._num_queued[is_routine] < (MAX_ROUTINE_RECORDS if is_routine else MAX_QUEUED_RECORDS):
            self._num_queued[is_routine] += 1
            self.enqueue(record)
        else:
            self._num_dropped += 1
            if self._num_dropped == 1:
                self._records.put(self._report_dropped)

    def note_taken(self, record: logging.LogRecord) -> None:
        with self.lock:  # type: ignore[union-attr]
            self._num_queued[_is_routine(record)] -= 1

    def drain(self) -> None:
        """Wait, with a timeout, until the records queued so far are written."""
        if self._is_started:
            self._records.put((written := threading.Event()).set)
            written.wait(_FLUSH_TIMEOUT_S)

    def _report_dropped(self) -> None:
        with self.lock:  # type: ignore[union-attr]
            count, self._num_dropped = self._num_dropped, 0
        log.warning("The log was blocked, and %d messages were dropped. Incident files are not affected.", count)


log_queue = _LogQueue()
for _logger in _LOGGERS.values():
    _logger.addFilter(log_queue.divert)
atexit.register(log_queue.drain)
os.register_at_fork(after_in_child=lambda: _LogQueue.__init__(log_queue))  # the listener does not survive a fork
