"""For --worker-extension-cls: lets the emulated A2 take the A3's int8 indexer, the only one that DCP can shard.

The import does it, so only a worker may import this.
"""

from dataclasses import replace

from vllm_ascend.device import hardware_profile

from tests.support.ascend.step_probe import StepProbe

_a2 = hardware_profile.get_current_hardware_profile()
_capabilities = _a2.capabilities | {hardware_profile.HardwareCapability.NATIVE_INT8_SPARSE}
hardware_profile._CURRENT_HARDWARE_PROFILE = replace(_a2, capabilities=_capabilities)


class A3Indexer(StepProbe):
    """vLLM mixes only one class into its worker's, so this one brings the probe along."""
