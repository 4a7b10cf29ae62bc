"""The HTTP front door of a prefill/decode deployment. It imports neither vLLM nor PyTorch."""
