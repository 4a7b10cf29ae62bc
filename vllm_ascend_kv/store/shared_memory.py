"""Lets the ranks of one host that hold the same KV, as MLA's do, keep it in one host tier.

The memory is a memfd, since containers have little room in /dev/shm. While the engine starts, a symbolic link leads
the other ranks to it.
"""

import hashlib
import mmap
import os
import tempfile
from pathlib import Path

import torch

from vllm_ascend_kv.memory.device import Buffer
from vllm_ascend_kv.memory.plan import Region

_ROSTER_BYTES = 1 << 16  # A byte for each rank, set once it has joined. It is a whole number of pages on any host.


class SharedMemory:
    """One rank's mapping of the memory of that `name`, which the first rank to ask for it creates.

    `buffer` has `nbytes` of address space. Only what is used takes memory.
    """

    def __init__(self, name: str, rank: int, nbytes: int) -> None:
        label = f"ascend-kv-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
        self._link = Path(tempfile.gettempdir(), label)
        self._file = os.memfd_create(label)
        try:
            self._join(label, rank)
            os.ftruncate(self._file, _ROSTER_BYTES + nbytes)
            tensor = torch.frombuffer(mmap.mmap(self._file, nbytes, offset=_ROSTER_BYTES), dtype=torch.uint8)
        except OSError:
            os.close(self._file)
            raise
        self.buffer = Buffer(Region(tensor.data_ptr(), nbytes), tensor)

    def _join(self, label: str, rank: int) -> None:
        try:
            self._link.symlink_to(f"/proc/{os.getpid()}/fd/{self._file}")
        except FileExistsError:
            unused, self._file = self._file, os.open(self._link, os.O_RDWR)
            os.close(unused)
            # Anyone can put a link there, and a rank that has ended may have left its number to another file.
            is_expected = os.readlink(f"/proc/self/fd/{self._file}") == f"/memfd:{label} (deleted)"
            if not is_expected or os.fstat(self._file).st_uid != os.geteuid():
                raise OSError(f"{self._link} leads to another file") from None
        os.pwrite(self._file, b"\1", rank)

    def ranks(self) -> list[int]:
        """Those that have joined."""
        return [rank for rank, has_joined in enumerate(os.pread(self._file, _ROSTER_BYTES, 0)) if has_joined]

    def close(self) -> None:
        """No more ranks can join. The memory lasts as long as any rank's `buffer`."""
        self._link.unlink(missing_ok=True)
        os.close(self._file)
