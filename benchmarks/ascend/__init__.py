"""A model of the hand-off on Ascend: real connectors on the emulated NPU, charged the vendor's published costs."""
