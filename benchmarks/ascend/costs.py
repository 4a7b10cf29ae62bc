"""What the link and the device cost. docs/performance.md gives the source of each figure."""

from dataclasses import dataclass

import numpy as np

TASK_SECONDS = 6e-6  # One copy, one row of a 2D copy within the device, or the least for a kernel.
LAUNCH_SECONDS = 71e-6  # The host's time for one operator.
DEVICE_BYTES_PER_SECOND = 600e9  # Copied within the device, so each is read and written.
HOST_BYTES_PER_SECOND = 20e9  # Copied between the device and the host.
MASTER_CALL_SECONDS, MASTER_KEY_SECONDS = 100e-6, 0.7e-6  # A call to the pool's master, and each key in it.

RUN_BYTES = (16 << 10) << np.arange(8)
NEW_MODE, OLD_MODE = '{"version":"1.3"}', ""


@dataclass(frozen=True)
class Link:
    """A kind of link between two cards, with its published GB/s for runs of each of `RUN_BYTES`."""

    name: str
    chip: str  # As `torch.npu.get_device_name` says.
    mode: str  # ASCEND_LOCAL_COMM_RES
    speeds: tuple[float, ...]
    collective_speed: float  # GB/s between two ranks of one engine, over HCCS.

    def seconds(self, lengths) -> float:
        """A run shorter than the table's first costs as much as that one, and a longer than its last has its speed."""
        lengths, costs = np.asarray(lengths), RUN_BYTES / np.array(self.speeds) / 1e9
        beyond = np.maximum(lengths - RUN_BYTES[-1], 0).sum() / self.speeds[-1] / 1e9
        return float(np.interp(lengths, RUN_BYTES, costs).sum() + beyond)

    def wire_seconds(self, nbytes: int) -> float:
        return nbytes / max(self.speeds) / 1e9


_A2, _A3 = "Ascend910B3", "Ascend910_9392"
LINKS = (
    Link("a2-roce-hixl_cs", _A2, NEW_MODE, (18.1, 22.6, 23.3, 23.5, 23.6, 23.5, 23.5, 23.7), 27.3),
    Link("a2-roce-comm", _A2, OLD_MODE, (0.70, 1.30, 2.71, 5.61, 11.1, 16.3, 24.0, 24.1), 27.3),
    Link("a3-hccs", _A3, NEW_MODE, (17.2, 34.8, 60.4, 88.5, 117, 136, 150, 165), 165),
)
# Reads of another host's memory, which is what a pool is.
ROCE_TO_DEVICE = Link("roce-to-device", _A2, NEW_MODE, (17.8, 21.7, 22.3, 22.5, 22.5, 22.5, 22.5, 22.7), 27.3)
OLD_ROCE_TO_DEVICE = Link("comm-to-device", _A2, OLD_MODE, (0.69, 1.32, 2.78, 5.66, 10.8, 17.1, 20.7, 22.9), 27.3)
FABRIC_TO_DEVICE = Link("fabric-to-device", _A3, NEW_MODE, (4.56, 10.0, 18.0, 30.0, 47.2, 62.5, 78.6, 88.8), 165)
ALL_LINKS = (*LINKS, ROCE_TO_DEVICE, OLD_ROCE_TO_DEVICE, FABRIC_TO_DEVICE)
