"""Marks that depend on the installed vLLM."""

from importlib.metadata import version

import pytest

# To keep `make test` short, most of its engines of vLLM 0.23 are those inside vllm-ascend.
FULL_ON_OLD_VLLM = [pytest.mark.full] if version("vllm").startswith("0.23") else []
