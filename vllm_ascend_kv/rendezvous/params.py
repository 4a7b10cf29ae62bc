"""Reads `kv_transfer_params`, which is client input, and says through which front door a request came."""

from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.rendezvous.tickets import Invitation, Ticket, Url

# Each of a batch's requests brings all its tickets, and the scheduler checks every one.
MAX_BATCH = 1024


class _ChildParams(msgspec.Struct):
    ticket: Ticket | None = None


class _RawParams(_ChildParams):
    """Routers add fields of their own, which are ignored."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    invitation: Invitation | None = None
    metaserver: Url | None = None
    prefill_failed: Annotated[str, msgspec.Meta(max_length=500)] | None = None
    batch_kv_transfer_params: Annotated[dict[str, _ChildParams], msgspec.Meta(max_length=MAX_BATCH)] | None = None


class TransferParams(NamedTuple):
    """One engine's part in a hand-off. Everything in it has passed the secret and the list of allowed URLs."""

    is_prefill: bool
    invitation: Invitation | None  # From our proxy.
    tickets: list[Ticket]  # P's on D, behind a P-first router. D's on P, behind a metaserver.
    metaserver: str | None
    prefill_failed: str | None


class TransferParamsParser:
    def __init__(self, trust: Trust, allowed_urls: tuple[str, ...] | None) -> None:
        self._trust, self._allowed_urls = trust, allowed_urls

    def read(self, raw: Any) -> TransferParams | None:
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
            self.peer_of(ticket)
        if params.invitation:
            if not params.invitation.is_authentic(self._trust):
                raise ValueError("the invitation is not signed with this engine's ASCEND_KV_SECRET")
            if not self._trust.enabled:
                self._check_url(params.invitation.callback)
        if params.do_remote_decode:
            return TransferParams(True, params.invitation, tickets, None, None)
        if params.metaserver:
            self._check_url(params.metaserver)
        if not (params.invitation or tickets or params.metaserver or params.prefill_failed):
            raise ValueError("do_remote_prefill comes with no ticket, invitation or metaserver")
        return TransferParams(False, params.invitation, tickets, params.metaserver, params.prefill_failed)

    def peer_of(self, ticket: Ticket) -> Peer:
        if not ticket.is_authentic(self._trust):
            raise ValueError("the ticket is not signed with this engine's ASCEND_KV_SECRET")
        try:
            return msgspec.convert((ticket.address, ticket.boot), Peer)
        except msgspec.ValidationError as error:
            raise ValueError(f"the ticket's address is wrong: {error}") from None

    def _check_url(self, url: str) -> None:
        """Nobody signs these, so with a secret only the operator's list can vouch for them."""
        if self._allowed_urls is None and not self._trust.enabled:
            return
        if not any(_is_under(url, allowed) for allowed in self._allowed_urls or ()):
            raise ValueError(f"{url!r} is not listed in the option 'metaservers'")


def _is_under(url: str, allowed: str) -> bool:
    given, base = urlsplit(url), urlsplit(allowed)
    plain = ".." not in given.path and "%" not in given.path and "\\" not in url
    return plain and given[:2] == base[:2] and f"{given.path}/".startswith(base.path.rstrip("/") + "/")
