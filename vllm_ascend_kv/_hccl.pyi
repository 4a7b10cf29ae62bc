"""The extension built from csrc/hccl*. Use it through `vllm_ascend_kv.transport.backends.hccl_group`."""

class HcclError(RuntimeError):
    """A failed or overdue call into HCCL or ACL."""

class Libraries:
    """libascendcl and libhccl, loaded. Threads may share it."""

    def __init__(self, acl: str, hccl: str, /) -> None: ...

class Communicator:
    """One end of a communicator of two, in a context and on a stream of its own. Rank 0 sends and rank 1 receives.

    One thread at a time may call it, once that thread has entered the device. Each call releases the GIL and restores
    the thread's context, and one that fails closes the communicator.
    """

    def __init__(
        self, libraries: Libraries, device: int, rank: int, *, buffer_mb: int, wait_ms: int, hccl_timeout_seconds: int
    ) -> None: ...
    def make_root_info(self) -> bytes:
        """Begin to listen for the other end. One end calls this, and both pass the result to `join`."""

    def join(self, root_info: bytes, /) -> None:
        """Wait for the other end, for up to HCCL_CONNECT_TIMEOUT. So does the first `move`."""

    def move(self, address: int, length: int, /) -> None:
        """Send or receive, within `wait_ms`. Returns or raises only when the device no longer uses these bytes."""

    def close(self) -> None:
        """Give back the device's resources, which garbage collection does not do."""
