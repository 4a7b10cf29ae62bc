"""Two doctors try each transport. The one that listens plays prefill; the other reads from it, as decode would."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec
import zmq

from vllm_ascend_kv.control.addresses import join_address, split_address
from vllm_ascend_kv.control.channel import Codec, Peer
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.doctor.findings import Finding
from vllm_ascend_kv.doctor.installation import REPORT_A_BUG
from vllm_ascend_kv.doctor.isolation import CLOSE_SECONDS, CheckFailed, isolated
from vllm_ascend_kv.memory.layout import Address
from vllm_ascend_kv.options.connectors import HandoffOptions
from vllm_ascend_kv.transport.messages import Endpoint

HELLO_SECONDS = 10.0
# For each transport, the module that it needs and what to look at when it fails.
TRANSPORTS = {
    "mooncake": ("mooncake", "Open ports 15000-17000, and 20000-21600 on NPUs, both ways, and check hccn.conf."),
    "hccl": ("torch", "Set HCCL_IF_IP (GLOO_SOCKET_IFNAME on a CPU), open ports 60000-60015 and check hccn.conf."),
    "datadist": ("llm_datadist", "Open the range of the option 'ports' both ways, and check hccn.conf."),
}


T = TypeVar("T")


class PeerRequest(msgspec.Struct, tag=True):
    """The reading doctor to the listening one: begin, serve the pattern over this transport, or end."""

    what: Literal["hello", "mooncake", "hccl", "datadist", "bye"]


class PeerReply(msgspec.Struct, tag=True):
    """The listening doctor's answer: where it serves the pattern, or why it does not."""

    served: tuple[Endpoint, Address] | None = None
    error: str = ""
    is_installed: bool = True


@dataclass(frozen=True)
class PeerCheck:
    """One host's end of the check between two doctors: `listen` on one, `read_from` on the other."""

    options: HandoffOptions
    host: str
    device: int
    timeout: float

    def listen(self, port: int, on_ready: Callable[[str], None]) -> Iterator[Finding]:
        """Serve one peer until it has finished."""
        with _socket(zmq.REP, self.host) as inbox, ExitStack() as serving:
            try:
                inbox.bind(f"tcp://{join_address(self.host, port)}")
            except zmq.ZMQError as error:
                remedy = "Give --host an address of this host, and --port a free port."
                yield Finding("problem", "peer", f"Cannot listen: {error}", remedy)
                return
            address = inbox.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")
            on_ready(address)
            codec = Codec(PeerRequest, Peer(address), Trust.from_environment())
            what = None
            while what != "bye":
                try:
                    what = _decode(codec, inbox.recv_multipart()[0], PeerRequest).what
                except ValueError as error:
                    answer = PeerReply(error=f"it refused our message: {error}")
                else:
                    serving.close()
                    answer = self._serve(what, serving) if what in TRANSPORTS else PeerReply()
                    if what in TRANSPORTS and not answer.served:
                        yield self._failure(what, answer, "here")
                inbox.send(codec.encode(Peer(address), answer))
        yield Finding("ok", "peer", "The peer has finished; its report has the results.")

    def _serve(self, transport: str, serving: ExitStack) -> PeerReply:
        if not _is_installed(transport):
            return PeerReply(is_installed=False)
        try:
            return PeerReply(serving.enter_context(self._run("serve", transport)))
        except CheckFailed as error:
            return PeerReply(error=str(error))

    def read_from(self, address: str) -> Iterator[Finding]:
        codec = Codec(PeerReply, Peer(address), Trust.from_environment())
        with _socket(zmq.REQ, self.host) as outbox:
            outbox.connect(f"tcp://{join_address(*split_address(address))}")

            def ask(what: Any, seconds: float) -> PeerReply:
                outbox.send(codec.encode(Peer(address), PeerRequest(what)))
                if not outbox.poll(int(seconds * 1000)):
                    raise TimeoutError(f"no answer within {seconds:g} s")
                return _decode(codec, outbox.recv_multipart()[0], PeerReply)

            try:
                if refusal := ask("hello", min(HELLO_SECONDS, self.timeout)).error:
                    raise ValueError(refusal)
                for transport in TRANSPORTS:
                    if _is_installed(transport):
                        yield self._read(transport, ask(transport, self.timeout + 2 * CLOSE_SECONDS))
                    else:
                        yield self._failure(transport, PeerReply(is_installed=False), "here")
                with suppress(TimeoutError):
                    ask("bye", 2 * CLOSE_SECONDS)
            except (TimeoutError, ValueError) as error:
                remedy = "Run `ascend-kv doctor --listen --host IP` there, with the same release and ASCEND_KV_SECRET."
                yield Finding("problem", "peer", f"{address}: {error}", remedy)

    def _read(self, transport: str, answer: PeerReply) -> Finding:
        if not answer.served:
            return self._failure(transport, answer, "on the peer")
        try:
            with self._run("read", transport, *answer.served) as speeds:
                return Finding("ok", transport, "Verified reading from the peer.", gb_per_second=speeds)
        except CheckFailed as error:
            if str(error).startswith("WrongBytes"):
                return Finding("problem", transport, str(error), REPORT_A_BUG)
            return self._failure(transport, PeerReply(error=str(error)), "here")

    def _run(self, role: str, transport: str, *arguments: object) -> AbstractContextManager[Any]:
        options = msgspec.structs.replace(self.options, transport=transport)
        check = f"vllm_ascend_kv.doctor.pattern:{role}"
        return isolated(self.timeout, check, options, self.host, self.device, *arguments)

    def _failure(self, transport: str, answer: PeerReply, where: str) -> Finding:
        """Only the configured transport has to work."""
        is_needed = transport == self.options.transport
        module, remedy = TRANSPORTS[transport]
        if answer.is_installed:
            return Finding("problem" if is_needed else "warning", transport, f"Failed {where}: {answer.error}", remedy)
        summary = f"Not tried: {module} is not installed {where}."
        return Finding("problem" if is_needed else "note", transport, summary, f"To use it, install {module}.")


def _is_installed(transport: str) -> bool:
    return importlib.util.find_spec(TRANSPORTS[transport][0]) is not None


def _decode(codec: Codec, frame: bytes, kind: type[T]) -> T:
    if not isinstance(message := codec.decode(frame)[1], kind):
        raise ValueError("the two doctors are of different releases")
    return message


@contextmanager
def _socket(kind: int, host: str) -> Iterator[zmq.Socket]:
    with zmq.Context() as context, context.socket(kind) as opened:
        opened.ipv6 = ":" in host
        opened.linger = 500  # Milliseconds, so that the last reply still leaves.
        opened.maxmsgsize = 1 << 20
        yield opened
