"""The extension built from csrc/. Use it through `vllm_ascend_kv.memory`."""

from collections.abc import Iterable, Sequence

from vllm_ascend_kv.memory.plan import Int64Array, Plan, Region

# One side of a gather: its allocation's number, its offset there, its height, and the pattern of its rows. An empty
# pattern means every row, in order.
Matrix = tuple[int, int, int, bytes]

def rows_of(pattern: bytes, /) -> Int64Array: ...

class AclError(RuntimeError):
    """A failed ACL call, with its name and its code."""

class AclDevice:
    """One NPU, reached through libascendcl. Any thread that has made the device current may use it."""

    def __init__(self, index: int, library: str, /) -> None: ...
    def allocate_host(self, nbytes: int, /) -> int: ...
    def free_host(self, address: int, /) -> None: ...
    def pin_host(self, address: int, nbytes: int, /) -> None: ...
    def unpin_host(self, address: int, /) -> None: ...
    @property
    def has_batches(self) -> bool: ...
    @property
    def has_2d_copies(self) -> bool: ...

class PlanRunner:
    """Checks plans against its regions, and runs them on the host or through ACL. Threads may share it."""

    def __init__(
        self, regions: Sequence[Region], npu: AclDevice | None = None, allocations: Sequence[Region] = ()
    ) -> None: ...
    def check(self, plans: Iterable[Plan], /) -> None:
        """Raise ValueError unless every run lies in one region."""

    def copy(self, plans: Iterable[Plan], /) -> list[tuple[Matrix, Matrix, int]]:
        """Check, then copy and wait without the GIL.

        Scattered runs within `allocations` are left to the caller, as gathers: a source, a target and a row's bytes.
        """

    def host_view(self, start: int, length: int, /) -> memoryview | None:
        """These bytes in place, if one host region holds them."""
