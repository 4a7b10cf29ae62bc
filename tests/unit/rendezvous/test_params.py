import msgspec
import pytest

from tests.support.simulation.bench import P
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.rendezvous.params import MAX_BATCH, TransferParamsParser
from vllm_ascend_kv.rendezvous.tickets import MAX_CLAIMS, Invitation, Ticket, decode_params, prefill_params

SECRET, OPEN = Trust("secret"), Trust(None)
TICKET = Ticket("transfer", "digest", P.address, P.boot)
INVITATION = Invitation("transfer", "http://127.0.0.1:8000/kv/callback")
LISTED = ("http://127.0.0.1:8000/v1",)


def with_ticket(ticket, **changes):
    return {"do_remote_prefill": True, "ticket": msgspec.to_builtins(ticket) | changes}


def with_metaserver(url):
    return {"do_remote_prefill": True, "metaserver": url}


@pytest.mark.parametrize("raw", [None, {}, {"do_remote_decode": False, "remote_host": None}, {"other": 1}])
def test_a_request_without_a_hand_off_has_no_params(raw):
    assert TransferParamsParser(SECRET, None).read(raw) is None


def test_each_routers_params_pass_with_the_secret():
    parser, ticket, invitation = TransferParamsParser(SECRET, LISTED), TICKET.signed(SECRET), INVITATION.signed(SECRET)
    assert parser.read(with_ticket(ticket)).tickets == [ticket]
    assert parser.peer_of(ticket) == P
    assert parser.read(prefill_params(invitation))[:2] == (True, invitation)
    assert parser.read(decode_params(invitation))[:2] == (False, invitation)
    assert parser.read(with_metaserver(LISTED[0] + "/metaserver")).metaserver == LISTED[0] + "/metaserver"


@pytest.mark.parametrize(
    "raw",
    [
        with_ticket(TICKET),
        with_ticket(TICKET.signed(Trust("another"))),
        *(with_ticket(TICKET.signed(SECRET), **{name: "127.0.0.1:9"}) for name in TICKET.__struct_fields__),
        {"do_remote_decode": True, "batch_kv_transfer_params": {"a": with_ticket(TICKET)}},
        decode_params(INVITATION),
        prefill_params(msgspec.structs.replace(INVITATION.signed(SECRET), callback="http://127.0.0.1:9/")),
        prefill_params(msgspec.structs.replace(INVITATION.signed(SECRET), claims=2)),
    ],
)
def test_a_missing_or_wrong_signature_is_refused(raw):
    with pytest.raises(ValueError, match="not signed with this engine's ASCEND_KV_SECRET"):
        TransferParamsParser(SECRET, None).read(raw)


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1:8001/v1",
        "https://127.0.0.1:8000/v1",
        "http://127.0.0.1:8000/v10",
        "http://127.0.0.1:8000/v1/../admin",
        "http://127.0.0.1:8000/v1/%2e%2e/admin",
        "http://127.0.0.1:8000@127.0.0.2/v1",
        "http://127.0.0.1:8000/v1/\\admin",
    ],
)
@pytest.mark.parametrize("trust", [SECRET, OPEN])
def test_an_unlisted_metaserver_is_refused(trust, url):
    with pytest.raises(ValueError, match="not listed in the option 'metaservers'"):
        TransferParamsParser(trust, LISTED).read(with_metaserver(url))


def test_a_url_needs_the_secret_or_the_list_once_either_is_set():
    assert TransferParamsParser(OPEN, None).read(with_metaserver(LISTED[0]))
    for parser, raw in (
        (TransferParamsParser(SECRET, None), with_metaserver(LISTED[0])),
        (TransferParamsParser(OPEN, LISTED), decode_params(INVITATION)),
    ):
        with pytest.raises(ValueError, match="not listed"):
            parser.read(raw)


@pytest.mark.parametrize(
    ("raw", "problem"),
    [
        ("text", "Expected `object`"),
        ({"do_remote_prefill": "yes"}, "do_remote_prefill"),
        ({"do_remote_prefill": True, "do_remote_decode": True}, "both set"),
        ({"do_remote_prefill": True, "remote_block_ids": [1]}, "no ticket"),
        (with_metaserver("file:///kv"), "metaserver"),
        (with_ticket(TICKET, transfer="x" * 129), "transfer"),
        (with_ticket(TICKET, transfer="\ud800"), "surrogate"),
        (with_ticket(TICKET, address="localhost:80"), "address is wrong"),
        (prefill_params(msgspec.structs.replace(INVITATION, claims=MAX_CLAIMS + 1)), "claims"),
        ({"do_remote_decode": True, "batch_kv_transfer_params": {str(i): {} for i in range(MAX_BATCH + 1)}}, "batch"),
    ],
)
def test_bad_parameters_are_refused_with_the_cause(raw, problem):
    with pytest.raises(ValueError, match=problem):
        TransferParamsParser(OPEN, None).read(raw)
