"""The folder and the quotas with which a process that lends memory lets Mooncake offload it to disk."""

import fcntl
import itertools
from collections.abc import MutableMapping
from pathlib import Path

from vllm_ascend_kv.options.mooncake_json import PoolSettings
from vllm_ascend_kv.options.parsing import OptionError

_VARIABLES = "MOONCAKE_OFFLOAD_"
_DEFAULTS = {
    # Mooncake writes only full buckets. Objects that fill none are lost by 0.3.13, and hold memory on 0.3.11.
    "BUCKET_KEYS_LIMIT": "1",
    "HEARTBEAT_INTERVAL_SECONDS": "1",  # No object can leave memory before the heartbeat that writes it.
    "BUCKET_EVICTION_POLICY": "fifo",  # 0.3.11 would never evict.
}


class OffloadFolder:
    """The first folder `rank_N` under `root`, from N = `rank`, that no other lender has. It is ours until `release`.

    Two lenders in one folder would delete each other's files, and engines of one host can have the same rank.
    """

    def __init__(self, root: str, rank: int) -> None:
        try:
            for number in itertools.count(rank):
                self.path = Path(root, f"rank_{number}").resolve()  # Mooncake refuses symbolic links.
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock = (self.path.parent / f"{self.path.name}.lock").open("w")
                try:
                    fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return
                except BlockingIOError:
                    self._lock.close()
        except OSError as error:
            raise OptionError(f"cannot offload to {root}: {error.strerror}") from None

    def empty(self) -> None:
        """Delete Mooncake's files. A client that starts would put all their objects back in the pool."""
        for path in self.path.iterdir():
            if path.suffix in (".bucket", ".meta"):
                path.unlink(missing_ok=True)

    def release(self) -> None:
        self._lock.close()


def set_quotas(environment: MutableMapping[str, str], settings: PoolSettings) -> None:
    """Set Mooncake's variables. `ssd_offload_size` outranks them, and otherwise those that are set stay."""
    if quota := int(settings.ssd_offload_size):
        # The first makes it evict. The second is the capacity that it tells the master, and other back ends' limit.
        environment[f"{_VARIABLES}BUCKET_MAX_TOTAL_SIZE"] = str(quota)
        environment[f"{_VARIABLES}TOTAL_SIZE_LIMIT_BYTES"] = str(quota)
    for name, value in _DEFAULTS.items():
        environment.setdefault(_VARIABLES + name, value)
