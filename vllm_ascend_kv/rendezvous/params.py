"""Validates a request's `kv_transfer_params`, which is client input, and says how the engine is to find its peer.

Router              P gets          D gets
`ascend-kv proxy`   an invitation   an invitation
P first             neither         the ticket from P's reply
metaserver          D's ticket      the metaserver's URL
"""

from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

import msgspec

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.rendezvous.tickets import Invitation, Ticket, Url

# Each of a batch's requests brings all its tickets, and the scheduler checks every one.
MAX_BATCH = 1024


class _ChildParams(msgspec.Struct):
    """The parameters for one prompt of a batch."""

    ticket: Ticket | None = None


class _RawParams(_ChildParams):
    """The fields that we read, not yet authenticated. Routers add fields of their own, which are ignored."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    invitation: Invitation | None = None
    proxy_request_id: Annotated[str, msgspec.Meta(max_length=256)] = ""
    metaserver: Url | None = None
    prefill_failed: Annotated[str, msgspec.Meta(max_length=500)] | None = None
    batch_kv_transfer_params: Annotated[dict[str, _ChildParams], msgspec.Meta(max_length=MAX_BATCH)] | None = None


class TransferParams(NamedTuple):
    """One engine's part in a hand-off. Its signatures and URLs have been checked."""

    is_prefill: bool
    invitation: Invitation | None  # From our proxy.
    tickets: list[Ticket]  # P's on D, behind a P-first router. D's on P, behind a metaserver.
    metaserver: str | None
    prefill_failed: str | None  # Why our proxy has no P for this request.
    proxy_request_id: str = ""


class TransferParamsParser:
    """Checks parameters against the secret and the option `metaservers`. Any thread may use it."""

    def __init__(self, trust: Trust, allowed_urls: tuple[str, ...] | None) -> None:
        self._trust, self._allowed_urls = trust, allowed_urls

    def read(self, raw: object) -> TransferParams | None:
        """None if the request asks for no hand-off. ValueError if it asks for one in a way that cannot be used."""
        if not raw:
            return None
        try:
            params = msgspec.convert(raw, _RawParams)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ValueError(str(error)) from None
        if not params.do_remote_decode and not params.do_remote_prefill:
            return None
        if params.do_remote_decode and params.do_remote_prefill:
            raise ValueError("do_remote_decode and do_remote_prefill are both set")
        children = params.batch_kv_transfer_params.values() if params.batch_kv_transfer_params else [params]
        tickets = [child.ticket for child in children if child.ticket]
        for ticket in tickets:
            self.peer_of(ticket)  # Raises if it is forged or malformed.
        if params.invitation:
            if not params.invitation.is_authentic(self._trust):
                raise ValueError("the invitation is not signed with this engine's ASCEND_KV_SECRET")
            if not self._trust.enabled:
                self._check_url(params.invitation.callback)
        if params.do_remote_decode:
            return TransferParams(True, params.invitation, tickets, None, None, params.proxy_request_id)
        if params.metaserver:
            self._check_url(params.metaserver)
        if not (params.invitation or tickets or params.metaserver or params.prefill_failed):
            raise ValueError("do_remote_prefill comes with no ticket, invitation or metaserver")
        return TransferParams(
            False, params.invitation, tickets, params.metaserver, params.prefill_failed, params.proxy_request_id
        )

    def peer_of(self, ticket: Ticket) -> Peer:
        """The scheduler that issued the ticket. Raises ValueError if the signature or the address is wrong."""
        if not ticket.is_authentic(self._trust):
            raise ValueError("the ticket is not signed with this engine's ASCEND_KV_SECRET")
        try:
            return msgspec.convert((ticket.address, ticket.boot), Peer)
        except msgspec.ValidationError as error:
            raise ValueError(f"the ticket's address is wrong: {error}") from None

    def _check_url(self, url: str) -> None:
        """Refuse an unsigned URL that `metaservers` does not list. With no such option and no secret, any passes."""
        if self._allowed_urls is None and not self._trust.enabled:
            return
        if not any(_is_under(url, allowed) for allowed in self._allowed_urls or ()):
            raise ValueError(f"{url!r} is not listed in the option 'metaservers'")


def _is_under(url: str, allowed: str) -> bool:
    given, base = urlsplit(url), urlsplit(allowed)
    plain = ".." not in given.path and "%" not in given.path and "\\" not in url
    same_origin = (given.scheme, given.netloc) == (base.scheme, base.netloc)
    return plain and same_origin and f"{given.path}/".startswith(base.path.rstrip("/") + "/")
