"""What the store needs of a pool. `lookup` and `transfers` call nothing else, so this is the seam for another one."""

from typing import Protocol

# A call on an object gives a status, which is negative for a failure. The store tells these two from the rest, so a
# back end must translate its own codes to them. The numbers are Mooncake's.
FULL = -200  # The pool has no room for the object.
MISSING = -704  # The pool has no object of that name.


class PoolBackend(Protocol):
    """A client of a pool of named objects. A fault of the pool is a miss or a negative status, never an exception.

    The calls on objects may block, so only the lookup, fetch and publish threads make them, several at once. The
    scheduler's or the model's thread calls `open` and `close`. Any thread may read `available` and call `suspend`, and
    neither may block. Addresses lie in buffers that the back end was given when it was made.
    """

    @property
    def available(self) -> bool:
        """False before `open`, while suspended and after `close`. Calls on objects then fail at once."""

    @property
    def client(self) -> object | None:
        """The library's own client, or None until it has first connected."""

    def open(self) -> None:
        """Try to connect now, and failing that in the background."""

    def suspend(self, reason: str, seconds: float = ...) -> None:
        """Be unavailable for `seconds`, and then until the pool answers."""

    def exist(self, names: list[str]) -> list[bool]:
        """Whether the pool has each object."""

    def get(self, names: list[str], addresses: list[int], sizes: list[int]) -> list[int]:
        """Read objects of distinct names, and return each one's size or a negative status.

        After a failure, bytes may still land at the addresses.
        """

    def put(self, names: list[str], addresses: list[int], sizes: list[int]) -> list[int]:
        """Write objects, and return 0 for each one that is stored, or a negative status."""

    def note(self, name: str) -> None:
        """See that an object of this name exists and is not evicted. Its value has no meaning. It may fail silently."""

    def size(self, name: str) -> int:
        """The object's length, or a negative status."""

    def remove(self, name: str) -> None:
        """Remove a damaged object, so that an engine can write it again."""

    def close(self) -> None:
        """Stop using the pool. Other threads may still be inside calls."""
