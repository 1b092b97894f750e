"""Multi-host logic that needs no cluster: packing, diagnosing a silent host, and authentication."""

import contextlib
import itertools
import socket

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from client import Engine, StartupError
from engine_proc.core.faults.hosts import diagnose_silence, most_cut_off, pack
from engine_proc.executor.ray.tcp_probe import TcpProbe, listen_at
from engine_wire.transport.channel import Dialer, Keys, TcpListener
from engine_wire.transport.reactor import Reactor
from tests.support.servers import wait_for


@given(st.integers(1, 16), st.lists(st.integers(0, 8), max_size=6), st.sets(st.integers(0, 5)))
def test_ranks_take_as_few_nodes_as_possible(num_ranks, free, preferred):
    taken, possible = pack(num_ranks, dict(enumerate(free)), preferred), min(num_ranks, sum(free))
    assert sum(taken.values()) == possible
    assert all(0 < count <= free[node] for node, count in taken.items())
    assert not taken or all(sum(fewer) < possible for fewer in itertools.combinations(free, len(taken) - 1))


@pytest.mark.parametrize(
    ("agent", "node", "kinds"),
    [
        ("closed", "closed", ["host_dead"] * 3),
        ("closed", "open", ["rank_dead"] * 3),
        ("closed", "silent", [None, "rank_dead", "rank_dead"]),
        ("open", "open", [None, None, "rank_hung"]),
        ("silent", "silent", [None, "link", "link"]),
        ("silent", "open", [None, "link", "link"]),
    ],
)
def test_the_diagnosis_of_a_silent_host(agent, node, kinds):
    losses = [diagnose_silence("far", agent, node, silence_s, timeout_s=2) for silence_s in (0.4, 2, 6)]
    assert [loss and loss.kind for loss in losses] == kinds
    assert "far" in losses[-1].summary


def test_the_host_that_is_given_up_mends_the_most_links_and_costs_the_fewest_ranks():
    assert most_cut_off([("a", "b"), ("c", "b")], {"a": 1, "b": 8, "c": 1}) == "b"
    assert most_cut_off([("a", "b")], {"a": 1, "b": 8}) == "a"


def test_a_tcp_probe_tells_a_listener_from_one_that_has_ended():
    with listen_at("127.0.0.1") as listener, contextlib.closing(TcpProbe(address := listener.getsockname())) as probe:
        wait_for(lambda: probe.result == "open")
    with contextlib.closing(TcpProbe(address)) as probe:
        wait_for(lambda: probe.result == "closed")


def test_only_an_admitted_key_is_heard_and_nothing_crosses_in_the_clear():
    reactor, heard, seen = Reactor(), [], bytearray()
    listener = TcpListener(str, reactor, "127.0.0.1")
    reactor.watch(listener.socket, lambda: heard.extend(message for _, message in listener.receive()))
    known, unknown = (Keys(listener.public_key, *zmq.curve_keypair()) for _ in range(2))
    listener.admitted.add(known.public)
    with contextlib.ExitStack() as opened:
        opened.callback(listener.close)
        for keys in (None, unknown):
            stranger = opened.enter_context(contextlib.closing(Dialer(listener.address, str, keys)))
            monitor = opened.enter_context(stranger.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED))
            stranger.send("a stranger's words")
            assert reactor.poll_until(lambda monitor=monitor: monitor.poll(0), 30)

        tap = opened.enter_context(listen_at("127.0.0.1"))
        friend = opened.enter_context(contextlib.closing(Dialer(f"tcp://127.0.0.1:{tap.getsockname()[1]}", str, known)))
        friend.send("a friend's words")
        near = opened.enter_context(tap.accept()[0])
        far = opened.enter_context(socket.create_connection(("127.0.0.1", int(listener.address.rpartition(":")[2]))))

        def relay(source, target):
            seen.extend(data := source.recv(65_536))
            target.sendall(data)

        reactor.watch(near.fileno(), lambda: relay(near, far))
        reactor.watch(far.fileno(), lambda: relay(far, near))
        assert reactor.run_until(lambda: heard, 30)
    assert heard == ["a friend's words"]
    assert b"CURVE" in seen
    assert b"words" not in seen


def test_without_ray_it_says_how_to_get_it(tiny, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    (tmp_path / "ray.py").write_text("raise ImportError('No module named ray')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(StartupError, match="Install Lockstep with its extra `ray` on every host"):
        Engine(tiny, distributed_executor_backend="ray")
