import os
import subprocess
import sys
import time

import pytest

from engine_wire.transport.channel import Dialer, Listener, PeerGoneError
from engine_wire.transport.reactor import Reactor
from tests.support.servers import wait_for


@pytest.fixture
def listener():
    channel = Listener(int)
    yield channel
    channel.close()


def test_a_reader_that_pauses_loses_nothing_and_a_gone_one_is_reported(listener):
    dialer = Dialer(listener.address, bytes)
    dialer.send(0)
    [(peer, _)] = wait_for(lambda: list(listener.receive()))
    messages = [b"%1000d" % number for number in range(20_000)]
    for message in messages:
        listener.send(peer, message)
    assert [dialer.wait() for _ in messages] == messages

    dialer.close()
    with pytest.raises(PeerGoneError):
        wait_for(lambda: list(listener.receive()) or listener.send(peer, b""))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
@pytest.mark.parametrize(("uid", "outcome"), [(0, "greeted"), (65_534, "dropped")])
def test_only_our_own_user_is_admitted(listener, uid, outcome):
    script = f"""
import os, socket
os.setuid({uid})
with socket.socket(socket.AF_UNIX) as connection:
    connection.settimeout(30)
    connection.connect("\\0{listener.address.removeprefix("ipc://@")}")
    print("greeted" if connection.recv(1) else "dropped")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == outcome


def test_a_pause_of_the_watcher_counts_as_one_tick():
    reactor = Reactor()
    reactor.every(1, lambda: time.sleep(1 if reactor.ticks == 1 else 0))
    times = []
    reactor.every(1, lambda: times.append(time.monotonic()))
    assert not reactor.run_until(lambda: False, timeout_s=0.5)
    assert times[-1] - times[0] > 0.25, "missed ticks were made up in a burst"
