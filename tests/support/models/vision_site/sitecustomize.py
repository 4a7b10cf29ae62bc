"""Lets PyPI's torchvision import beside a CPU build of PyTorch, where it cannot load its CUDA kernels."""

import torch

for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
