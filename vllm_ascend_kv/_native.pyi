"""The extension built from csrc/. Use it through `vllm_ascend_kv.memory`."""

from collections.abc import Iterable, Sequence

from vllm_ascend_kv.memory.plan import Plan, Region

class AclError(RuntimeError):
    """A failed ACL call, with its name and its code."""

class AclDevice:
    """One NPU, reached through libascendcl. Any thread that has made the device current may use it."""

    def __init__(self, index: int, library: str, /) -> None: ...
    def allocate_host(self, nbytes: int, /) -> int: ...
    def free_host(self, address: int, /) -> None: ...
    @property
    def has_batches(self) -> bool: ...
    @property
    def has_2d_copies(self) -> bool: ...

class PlanRunner:
    """Checks plans against its regions, and runs them on the host or through ACL. Threads may share it."""

    def __init__(self, regions: Sequence[Region], npu: AclDevice | None = None) -> None: ...
    def check(self, plans: Iterable[Plan], /) -> None:
        """Raise ValueError unless every run lies in one region."""

    def copy(self, plans: Iterable[Plan], /) -> None:
        """Check, then copy and wait without the GIL."""

    def calls_within_device(self, plans: Iterable[Plan], /) -> list[int]:
        """Check, then count each plan's ACL calls; 0 unless all of the plan stays within the device."""

    def host_view(self, start: int, length: int, /) -> memoryview | None:
        """These bytes in place, if one host region holds them."""
