"""What the prefill side and the decode side of one hand-off scheduler share."""

import threading
from dataclasses import dataclass, field

from vllm_ascend_kv.connectors.admission.review import Admission
from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.handoff import messages
from vllm_ascend_kv.handoff.context import ProtocolContext
from vllm_ascend_kv.memory.layout import CacheGroup
from vllm_ascend_kv.rendezvous.callbacks import CallbackClient
from vllm_ascend_kv.rendezvous.params import TransferParamsParser
from vllm_ascend_kv.rendezvous.tickets import Ticket


@dataclass
class SchedulerContext:
    """What the prefill side and the decode side of one scheduler share.

    `lock` guards both sides and their books against the threads of the control channel and of the HTTP callbacks.
    `admission` is for the scheduler's thread only, even under the lock.
    """

    me: Peer
    protocol: ProtocolContext
    trust: Trust
    params_parser: TransferParamsParser
    callbacks: CallbackClient
    fingerprint: dict[str, str]
    admission: Admission
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def groups(self) -> list[CacheGroup]:
        return self.admission.groups

    def ticket(self, key: messages.OfferKey) -> Ticket:
        """What tells a peer how to reach this scheduler about the offer `key`."""
        return Ticket(key.transfer, key.digest, self.me.address, self.me.boot).signed(self.trust)
