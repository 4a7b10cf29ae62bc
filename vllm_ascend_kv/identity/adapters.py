"""The identity of a LoRA adapter on disk. Unlike a model's, it covers every byte of every tensor."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from vllm_ascend_kv.identity.settings import Effect, deciding
from vllm_ascend_kv.identity.weights import complete_identity, weights_identity

CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # vLLM takes the first.


class AdapterFiles(NamedTuple):
    """The files that vLLM would load now. Two values are equal only if nobody has written to the files in between."""

    weights: Path
    size: int
    stamps: tuple[tuple[int, ...], ...]


class AdapterContent(NamedTuple):
    """What was read from an adapter's files."""

    digest: str  # The same for any name, path, order of tensors and formatting of the JSON.
    first_release_digest: str  # What our first release put into pool keys, beside the name.


def adapter_files(folder: Path) -> AdapterFiles | None:
    """The adapter's files, or None if the folder holds none. It reads no content, so every request can call it."""
    try:
        weights = next(folder / name for name in _WEIGHT_FILES if (folder / name).is_file())
        stats = [weights.stat(), (folder / CONFIG_FILE).stat()]
    except (OSError, ValueError, StopIteration):
        return None
    stamps = tuple((each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats)
    return AdapterFiles(weights, stats[0].st_size, stamps)


def read_adapter(files: AdapterFiles) -> AdapterContent | None:
    """Digest the adapter's files. None if they are damaged, or change while they are read."""
    folder = files.weights.parent
    try:
        text = (folder / CONFIG_FILE).read_bytes()
        config = json.loads(text, parse_int=float)  # 16 and 16.0 scale alike.
        # The first pattern that matches a module applies, so here the order of keys counts.
        config |= {name: list(value.items()) for name, value in config.items() if isinstance(value, dict)}
        settings = json.dumps(deciding("PEFTHelper", Effect.ADAPTED, config))
        content = AdapterContent(
            hashlib.sha256((settings + complete_identity(files.weights)).encode()).hexdigest()[:32],
            hashlib.sha256(text).hexdigest()[:32] + weights_identity(folder),
        )
    except Exception:  # Whatever is wrong with the adapter is for the worker that loads it to report.
        return None
    return content if adapter_files(folder) == files else None
