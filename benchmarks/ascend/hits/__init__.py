"""Models hits in a pool and in the host tier, for our store and vllm-ascend's."""
