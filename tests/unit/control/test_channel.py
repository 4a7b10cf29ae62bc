import contextlib
import queue
import resource
import time

import pytest
import zmq

from tests.support.simulation.bench import D, P
from vllm_ascend_kv.control import channel
from vllm_ascend_kv.control.addresses import split_address
from vllm_ascend_kv.control.channel import Channel, Codec, OtherVersion, Peer
from vllm_ascend_kv.control.trust import Trust

DEADLINE = 60


@pytest.fixture
def listen(monkeypatch):
    """Opens a channel for bytes. What it receives goes to its `heard`."""
    monkeypatch.setattr(channel, "TICK_SECONDS", 0.01)

    def listen(ports=None, secret=None, on_message=None):
        opened = Channel(bytes, "127.0.0.1", ports, Trust(secret))
        stack.callback(opened.close)
        opened.heard = queue.SimpleQueue()
        opened.start(on_message or (lambda *heard: opened.heard.put(heard)))
        return opened

    with contextlib.ExitStack() as stack:
        yield listen


def port_of(opened):
    return split_address(opened.me.address)[1]


def test_messages_arrive_in_order_with_their_sender(listen):
    a, b = listen(secret="secret"), listen(secret="secret")
    for message in (b"1", b"2"):
        a.send(b.me, message)
    assert [b.heard.get(timeout=DEADLINE) for _ in range(2)] == [(a.me, b"1"), (a.me, b"2")]


def test_a_range_skips_taken_ports_and_names_itself_when_full(listen):
    taken = port_of(listen())
    ports = range(taken, min(taken + 200, 65536))
    assert port_of(listen(ports)) in ports[1:]
    with pytest.raises(OSError, match=f"any of the ports {taken}-{taken} of 127.0.0.1.*`ports`"):
        listen(range(taken, taken + 1))


def test_an_oversize_message_is_dropped_and_later_ones_arrive(listen, monkeypatch):
    monkeypatch.setattr(channel, "MAX_MESSAGE_BYTES", 1000)
    a, b = listen(), listen()
    a.send(b.me, bytes(1001))
    give_up = time.monotonic() + DEADLINE
    while b.heard.empty() and time.monotonic() < give_up:
        a.send(b.me, b"small")
        time.sleep(0.02)
    assert b.heard.get_nowait() == (a.me, b"small")


def test_a_message_for_an_earlier_process_is_dropped(listen):
    a, b = listen(), listen()
    a.send(Peer(b.me.address, "earlier"), b"stale")
    a.send(Peer(b.me.address), b"for anyone")
    assert b.heard.get(timeout=DEADLINE) == (a.me, b"for anyone")


def test_both_sides_learn_of_another_version(listen, monkeypatch):
    old, version = listen(), channel.PROTOCOL_VERSION
    monkeypatch.setattr(channel, "PROTOCOL_VERSION", version + 1)
    new = listen()
    new.send(old.me, b"hello")
    assert old.heard.get(timeout=DEADLINE) == (new.me, OtherVersion(theirs=version + 1, ours=version))
    assert new.heard.get(timeout=DEADLINE) == (old.me, OtherVersion(theirs=version, ours=version + 1))


def test_an_answer_about_versions_is_not_answered():
    frame = Codec(bytes, P, Trust(None), version=2).encode(D, OtherVersion(1, 2))
    assert Codec(bytes, D, Trust(None), version=1).decode(frame) == (P, OtherVersion(2, 1), False)


@pytest.mark.parametrize("secret", [None, "another"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_missing_or_wrong_signature_is_refused(secret, version):
    frame = Codec(bytes, P, Trust(secret), version).encode(D, b"message")
    with pytest.raises(ValueError, match="ASCEND_KV_SECRET"):
        Codec(bytes, D, Trust("secret"), 1).decode(frame)


def test_a_failing_handler_does_not_end_the_channel(listen):
    quotients = queue.SimpleQueue()
    a, b = listen(), listen(on_message=lambda _, message: quotients.put(6 // len(message)))
    for message in (b"", b"12"):
        a.send(b.me, message)
    assert quotients.get(timeout=DEADLINE) == 3


def test_sending_to_a_peer_that_does_not_read_never_blocks(listen):
    a, deaf = listen(), Channel(bytes, "127.0.0.1", None, Trust(None))
    with contextlib.closing(deaf):
        for _ in range(3 * channel.MAX_QUEUED_MESSAGES):
            a.send(deaf.me, bytes(2000))
        a.send(a.me, b"still here")
        assert a.heard.get(timeout=DEADLINE) == (a.me, b"still here")


def test_connections_are_limited(listen, monkeypatch):
    monkeypatch.setattr(channel, "MAX_PEERS", 2)
    a, others = listen(), [listen() for _ in range(3)]
    for other in others * 2:
        a.send(other.me, b"hello")
        assert other.heard.get(timeout=DEADLINE) == (a.me, b"hello")
        assert len(a._outboxes) <= 2


@pytest.mark.parametrize(
    "address", ["", "localhost:80", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:65536", "*:80", "[::1%a;localhost]:80"]
)
def test_only_numeric_addresses_pass(address):
    with pytest.raises(ValueError):
        Peer(address)


def test_ipv6_addresses_pass():
    assert split_address("[::1]:80") == ("::1", 80)
    assert split_address("[fe80::1%eth0]:80") == ("fe80::1%eth0", 80)


def test_each_of_2048_peers_is_connected_once_even_under_a_low_soft_limit_on_files(listen, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 4 * 2048:
        pytest.skip("the hard limit on open files is too low")
    connected = []
    monkeypatch.setattr(zmq.Socket, "connect", lambda _, address: connected.append(address))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        a = listen()
        for port in [*range(1, 2049)] * 3:
            a.send(Peer(f"127.0.0.1:{port}"), b"hello")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        monkeypatch.undo()
    assert len(connected) == len(set(connected)) == 2048
