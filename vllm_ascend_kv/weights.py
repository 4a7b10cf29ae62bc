"""The identity of a checkpoint: the same under any path, and cheap for any size."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SAMPLE_BYTES = 256
SAMPLES_PER_TENSOR = 3
SAMPLES_PER_OTHER_FILE = 4096
_OTHER_FORMATS = ("*.bin", "*.pt", "*.gguf")
_INCIDENTAL_CONFIG_KEYS = ("_name_or_path", "transformers_version")


def weights_identity(checkpoint: Path) -> str:
    """Digest the config, and the name, dtype, shape and samples of every tensor, however they are split into files.

    Pool keys contain this value, so it must not change between releases.
    """
    files = [checkpoint] if checkpoint.is_file() else sorted(checkpoint.glob("*.safetensors"))
    files = files or sorted(path for pattern in _OTHER_FORMATS for path in checkpoint.glob(pattern))
    if not files:
        raise FileNotFoundError(f"found no weight files in {checkpoint}")
    with ThreadPoolExecutor(16) as threads:  # Network file systems are slow to seek.
        parts = sorted(part for parts in threads.map(_file_digests, files) for part in parts)
    return hashlib.sha256(config_identity(checkpoint).encode() + b"".join(parts)).hexdigest()[:32]


def config_identity(checkpoint: Path) -> str:
    path = checkpoint / "config.json"
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    kept = {key: value for key, value in config.items() if key not in _INCIDENTAL_CONFIG_KEYS}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:32]


def _file_digests(path: Path) -> list[bytes]:
    with path.open("rb") as file:
        if path.suffix != ".safetensors":
            return [_digest(file.fileno(), "", 0, path.stat().st_size, SAMPLES_PER_OTHER_FILE)]
        header_size = int.from_bytes(file.read(8), "little")
        if not 0 < header_size < path.stat().st_size:
            raise ValueError(f"{path} is not a safetensors file")
        tensors = json.loads(file.read(header_size))
        tensors.pop("__metadata__", None)
        digests = []
        for name, tensor in tensors.items():
            start, end = (8 + header_size + offset for offset in tensor["data_offsets"])
            label = f"{name} {tensor['dtype']} {tensor['shape']}"
            digests.append(_digest(file.fileno(), label, start, end, SAMPLES_PER_TENSOR))
        return digests


def _digest(descriptor: int, label: str, start: int, end: int, samples: int) -> bytes:
    digest, size = hashlib.sha256(f"{label} {end - start}".encode()), min(SAMPLE_BYTES, end - start)
    for index in range(samples):
        digest.update(os.pread(descriptor, size, start + (end - start - size) * index // (samples - 1)))
    return digest.digest()
