"""What travels over HTTP so that P and D can find each other: tickets, and our proxy's callback.

Both engines POST a `Registration` to the callback, one for each engine request. The proxy pairs them by prompt digest
and answers:

    200  a `Pairing`
    202  nothing yet, after at most `CALLBACK_HOLD_SECONDS`; the engine posts the same registration again
    4xx  the transfer is unknown or over; the body says why

If D then gets no KV, it posts a `Setback` to the callback's `/setback`.
"""

from typing import Annotated, Any, Literal, Self

import msgspec

from vllm_ascend_kv.control.messages import Name
from vllm_ascend_kv.control.trust import Trust

CALLBACK_HOLD_SECONDS = 4.0
MAX_CLAIMS = 16384
# In D's `kv_transfer_params`: the proxy completes the answer if vllm-ascend's recompute scheduler ends the request.
RESUBMITS = "resubmits"
# In both engines' `kv_transfer_params`: the id by which the client and the proxy know the request. Only for the log.
REQUEST_ID = "proxy_request_id"
# The key under which our proxy nests its parameters when it cannot tell which connector an engine runs. At the top
# level they could crash another package's connector.
SEALED = "ascend_kv"

Url = Annotated[str, msgspec.Meta(max_length=2048, pattern=r"^https?://")]
Claims = Annotated[int, msgspec.Meta(ge=0, le=MAX_CLAIMS)]


class Signed(msgspec.Struct, frozen=True, kw_only=True):
    """A struct whose signature covers its fields and its class's name, so a subclass cannot be renamed."""

    signature: Annotated[str, msgspec.Meta(max_length=64)] = ""

    def _signed_fields(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.to_builtins(self).items() if name != "signature"}

    def signed(self, trust: Trust) -> Self:
        return msgspec.structs.replace(self, signature=trust.sign_fields(type(self).__name__, self._signed_fields()))

    def is_authentic(self, trust: Trust) -> bool:
        return trust.verify_fields(type(self).__name__, self._signed_fields(), self.signature)


class Ticket(Signed, frozen=True):
    """Says that the scheduler at `address` has a request with this prompt: P to offer its KV, or D to claim it."""

    transfer: Name
    digest: Name
    address: Name
    boot: Name


class Invitation(Signed, frozen=True):
    """Our proxy's instruction to an engine to register at `callback`.

    P's offer can be claimed `claims` times, once for each of D's samples.
    """

    transfer: Name
    callback: Url
    claims: Claims = 1


class Registration(msgspec.Struct, frozen=True):
    """What an engine posts to our proxy's callback for one of its requests."""

    id: Name  # Repeated posts of one registration share it.
    role: Literal["prefill", "decode"]
    ticket: Ticket


class Pairing(msgspec.Struct, frozen=True):
    """Our proxy's answer to a `Registration`.

    D gets P's `ticket`, or None if P served the request without this prompt, in which case D computes it.
    P gets the number of `claims` that were paired with its registration, once all are or no more can come.
    """

    ticket: Ticket | None = None
    claims: Claims = 0


class Setback(Signed, frozen=True):
    """D's word to our proxy that a hand-off has failed. Its `kv_load_failure_policy` decides what follows."""

    transfer: Name
    cause: Name
    detail: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


def prefill_params(invitation: Invitation) -> dict[str, Any]:
    """`kv_transfer_params` for the request to P."""
    return {"do_remote_decode": True, "do_remote_prefill": False, "invitation": msgspec.to_builtins(invitation)}


def decode_params(invitation: Invitation) -> dict[str, Any]:
    """`kv_transfer_params` for the request to D."""
    return {"do_remote_decode": False, "do_remote_prefill": True, "invitation": msgspec.to_builtins(invitation)}


def no_prefill_params(reason: str) -> dict[str, Any]:
    """`kv_transfer_params` for D when no P is left: its `kv_load_failure_policy` decides."""
    return {"do_remote_decode": False, "do_remote_prefill": True, "prefill_failed": reason[:500]}
