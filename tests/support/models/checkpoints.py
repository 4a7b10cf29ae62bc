"""Writes tiny checkpoints that Transformers cannot build, on first use."""

import fcntl
import hashlib
import inspect
import json
import shutil
from pathlib import Path

from harness.serving.models import CACHE, SMALL_VOCAB_SIZE, model_path


class Weights(dict):
    """Random tensors by name."""

    def __init__(self):
        import torch

        self._generator = torch.Generator().manual_seed(0)

    def normal(self, name, *shape, deviation=1.0, mean=0.0):
        import torch

        self[name] = (torch.randn(shape, generator=self._generator) * deviation + mean).bfloat16()

    def linear(self, name, outputs, inputs, gain=1.0):
        self.normal(f"{name}.weight", outputs, inputs, deviation=gain * inputs**-0.5)

    def row_parallel(self, name, outputs, inputs, gain=1.0):
        """A projection that ranks sum, in which each output reads only one half of the inputs.

        Of two ranks, one then adds an exact zero, so they do not change the answer even in bfloat16.
        """
        self.linear(name, outputs, inputs, gain * 2**0.5)
        weight = self[f"{name}.weight"]
        weight[::2, : inputs // 2] = weight[1::2, inputs // 2 :] = 0

    def norm(self, name, size, gain=1.0):
        self.normal(f"{name}.weight", size, deviation=0.1, mean=gain)


def checkpoint(name, config, fill, **other_files):
    """The folder of a model with the words t0, t1 and so on. `fill(weights, config)` adds its tensors.

    `other_files` are written as JSON, like `config`.
    """
    sources = (Path(file).read_bytes() for file in (__file__, inspect.getfile(fill)))
    folder = CACHE / f"{name}-{hashlib.sha256(b''.join([json.dumps(config).encode(), *sources])).hexdigest()[:8]}"
    if not folder.exists():
        with_tokenizer = Path(model_path("gqa", vocab_size=SMALL_VOCAB_SIZE))
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                _write(CACHE / "unfinished", {"config": config, **other_files}, fill, with_tokenizer).rename(folder)
    return str(folder)


def _write(folder, files, fill, with_tokenizer):
    from safetensors.torch import save_file

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for file in with_tokenizer.glob("tokenizer*"):
        shutil.copy(file, folder)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    fill(weights := Weights(), files["config"])
    save_file(dict(weights), folder / "model.safetensors", {"format": "pt"})
    return folder
