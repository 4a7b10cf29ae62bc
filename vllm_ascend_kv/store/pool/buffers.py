"""The memory through which one thread moves a batch of objects to or from the pool."""

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.plan import Plan


class ObjectBuffer:
    """Objects are packed and checked in `host`, and the back end reads and writes `exposed`.

    The two are the same memory, unless the link to the pool needs a buffer `on_device`. One thread uses it at a time.
    """

    def __init__(self, device: Device, size: int, on_device: bool) -> None:
        self.host = device.allocate_host(size)
        self.exposed = device.allocate(size) if on_device else self.host
        self._copier = Copier(device, [self.host.region, self.exposed.region]) if on_device else None

    def expose(self, nbytes: int) -> None:
        """Make the first bytes of `host` ready for a put."""
        if self._copier:
            self._copier.copy([self._to_device(nbytes)])

    def collect(self, nbytes: int) -> None:
        """Bring to `host` the first bytes of what a get has written."""
        if self._copier:
            self._copier.copy([self._to_device(nbytes).reversed()])

    def _to_device(self, nbytes: int) -> Plan:
        return Plan.of([self.host.region.start], [self.exposed.region.start], [nbytes])
