"""Reports how this host's NPUs would connect: HIXL's link mode and timeout, and the way to the pool's memory."""

from collections.abc import Iterator, Mapping

from vllm_ascend_kv.doctor.findings import Finding
from vllm_ascend_kv.options.mooncake_json import PoolSettings
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.store.pool import ascend
from vllm_ascend_kv.transport import hixl
from vllm_ascend_kv.transport.hixl import Chip, LinkMode, Releases

_MODE, _TIMEOUT, _POOL = "link mode", "link timeout", "pool"
_NEW_MODE_NEEDS = "CANN {}.{} and driver {}.{}".format(*hixl.HIXL_CS_CANN, *hixl.HIXL_CS_DRIVER)


def check_links(
    environment: Mapping[str, str], chip: Chip, releases: Releases, pool: PoolSettings | None
) -> Iterator[Finding]:
    """`environment` is the operator's, without the defaults that an engine adds. `pool` is the configured one."""
    yield _check_mode(environment, chip, releases)
    yield _check_timeout(environment)
    yield from _check_pool(environment, chip, releases, pool)


def _check_mode(given: Mapping[str, str], chip: Chip, releases: Releases) -> Finding:
    environment = dict(given)
    try:
        hixl.set_default_mode(environment, releases, chip)
        mode = hixl.link_mode(environment, chip, releases)
    except OptionError as error:
        return Finding("problem", _MODE, str(error), "Correct it, or the engine will not start.")
    summary = f"This {chip} links in HIXL's mode {mode}. Its peers must have the same."
    if mode is LinkMode.COMM:
        if not releases.have_hixl_cs:
            remedy = f"{LinkMode.HIXL_CS} needs {_NEW_MODE_NEEDS}."
        else:
            remedy = f"For {LinkMode.HIXL_CS}, unset {hixl.MODE_VARIABLE} and {ascend.BUFFER_POOL} on every host."
        return Finding("warning", _MODE, f"{summary} In this mode short runs are slow.", remedy)
    if ascend.has_relay_buffers(environment):
        remedy = f"Unset {ascend.BUFFER_POOL}, or set {hixl.MODE_VARIABLE}='' on every host."
        return Finding("problem", _MODE, f"{summary} HIXL refuses {ascend.BUFFER_POOL} in this mode.", remedy)
    if not releases.have_hixl_cs:
        remedy = f"Upgrade, or set {hixl.MODE_VARIABLE}='' and name no protocol in {ascend.RESOURCES}."
        return Finding("warning", _MODE, f"{summary} It needs {_NEW_MODE_NEEDS}, which were not found.", remedy)
    return Finding("ok", _MODE, summary)


def _check_timeout(environment: Mapping[str, str]) -> Finding:
    try:
        given, card = hixl.transfer_timeout_ms(environment) / 1000, hixl.card_timeout_ms(environment) / 1000
    except OptionError as error:
        return Finding("problem", _TIMEOUT, str(error), "Correct it, or the engine will not start.")
    summary = f"A transfer is given {given:.1f} s"
    if given < card:
        remedy = "Unset ASCEND_TRANSFER_TIMEOUT. To fail sooner, lower HCCL_RDMA_TIMEOUT, which the model obeys too."
        return Finding("warning", _TIMEOUT, f"{summary}, but the network card's retries need {card:.1f} s.", remedy)
    return Finding("ok", _TIMEOUT, f"{summary}, which covers the network card's retries.")


def _check_pool(
    given: Mapping[str, str], chip: Chip, releases: Releases, pool: PoolSettings | None
) -> Iterator[Finding]:
    environment = dict(given)
    try:
        ascend.set_pool_defaults(environment, chip, releases)
        access = ascend.pool_access(environment, chip, releases, pool or PoolSettings())
    except OptionError as error:
        if pool:
            yield Finding("problem", _POOL, f"The pool cannot work: {error}.", "Do that, or the engine will not start.")
        else:
            yield Finding("note", _POOL, f"None is configured. With one, {error}.")
        return
    if given.get(ascend.FABRIC) == "1" and access.link is not ascend.PoolLink.FABRIC:
        yield Finding("note", _POOL, f"{ascend.FABRIC} is ignored: only an A3 has fabric memory.")
    engine = "a transfer engine of its own" if access.own_engine else "the hand-off's transfer engine"
    uses = "The pool uses" if pool else "None is configured. A pool would use"
    yield Finding("ok", _POOL, f"{uses} {access.link.value}, with {engine}.")
