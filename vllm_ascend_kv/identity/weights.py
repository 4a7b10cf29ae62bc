"""The identity of a checkpoint: the same under any path, and cheap for any size."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SAMPLE_BYTES = 256
SAMPLES_PER_TENSOR = 3
SAMPLES_PER_OTHER_FILE = 4096
_READ_BYTES = 1 << 22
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
    return json_identity(checkpoint / "config.json")


def json_identity(path: Path) -> str:
    """Digest a Transformers configuration file, however it is formatted. A missing one counts as empty."""
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    kept = {key: value for key, value in config.items() if key not in _INCIDENTAL_CONFIG_KEYS}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:32]


def complete_identity(path: Path) -> str:
    """Digest every byte of every tensor in one file, whatever their order and the file's metadata."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for label, start, end in sorted(_tensors(path)):
            digest.update(f"{label} {end - start}".encode())
            for offset in range(start, end, _READ_BYTES):
                digest.update(os.pread(file.fileno(), min(_READ_BYTES, end - offset), offset))
    return digest.hexdigest()[:32]


def _file_digests(path: Path) -> list[bytes]:
    samples = SAMPLES_PER_TENSOR if path.suffix == ".safetensors" else SAMPLES_PER_OTHER_FILE
    with path.open("rb") as file:
        return [_digest(file.fileno(), *tensor, samples) for tensor in _tensors(path)]


def _tensors(path: Path) -> list[tuple[str, int, int]]:
    """Each tensor's label, and where its bytes start and end. A file of another format counts as one tensor."""
    size = path.stat().st_size
    if path.suffix != ".safetensors":
        return [("", 0, size)]
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if not 0 < header_size < size:
            raise ValueError(f"{path} is not a safetensors file")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    tensors = []
    for name, tensor in header.items():
        start, end = (min(8 + header_size + offset, size) for offset in tensor["data_offsets"])
        tensors.append((f"{name} {tensor['dtype']} {tensor['shape']}", max(0, start), end))
    return tensors


def _digest(descriptor: int, label: str, start: int, end: int, samples: int) -> bytes:
    """Digest a tensor's label and size, and evenly spaced samples of its bytes."""
    digest = hashlib.sha256(f"{label} {end - start}".encode())
    size = min(SAMPLE_BYTES, end - start)
    for index in range(samples):
        digest.update(os.pread(descriptor, size, start + (end - start - size) * index // (samples - 1)))
    return digest.digest()
