"""What every state machine is given: a way to send, the time limits, and somewhere to report."""

import logging
from dataclasses import dataclass

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.handoff.messages import OfferKey, Send
from vllm_ascend_kv.metrics import Failure, Recorder

logger = logging.getLogger("vllm.ascend_kv")


@dataclass(frozen=True)
class Timing:
    """The protocol's time limits, in seconds."""

    lease: float = 10.0  # A peer that is silent for this long counts as dead.
    offer: float = 20.0  # How long one side waits for the other's first message.
    patience: float = 3600.0  # Ends even a wait that a live peer keeps renewing.

    @property
    def heartbeat(self) -> float:
        """How often messages are repeated, which renews leases and makes up for lost ones."""
        return min(1.0, self.lease / 5)

    @property
    def resume(self) -> float:
        """How long D keeps its blocks for a request that P has preempted."""
        return 2 * self.lease


@dataclass(frozen=True)
class ProtocolContext:
    """What connects a state machine to its process. Any thread may use it."""

    send: Send
    timing: Timing
    recorder: Recorder

    def report(self, key: OfferKey, peer: Peer | None, failure: Failure) -> None:
        """Count and log a failed hand-off."""
        self.recorder.record("failures_total", label=failure.cause)
        logger.error(
            "KV hand-off failed: transfer=%r peer=%s cause=%s: %r", key.transfer, peer and peer.address, *failure
        )
