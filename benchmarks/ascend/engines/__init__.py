"""vLLM's engine cores and vllm-ascend's workers, each in a process of its own, with no forward pass."""
