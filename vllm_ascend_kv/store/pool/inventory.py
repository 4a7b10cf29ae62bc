"""What a pool holds, as its master's HTTP port tells."""

import http.client
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import unquote

from prometheus_client.parser import text_string_to_metric_families

from vllm_ascend_kv.store.pool.objects import KEY_PREFIX
from vllm_ascend_kv.store.pool.served_names import NOTE_PREFIX, read_note

_SEGMENT_SIZE, _SEGMENT_USED = "segment_total_capacity_bytes", "segment_allocated_bytes"
_DISK_SIZE, _DISK_USED = "master_total_file_capacity_bytes", "master_allocated_file_size_bytes"


@dataclass(frozen=True)
class Space:
    """Memory or disk that is lent to the pool."""

    used_bytes: int
    capacity_bytes: int


@dataclass(frozen=True)
class Model:
    """One set of weights that has objects in the pool."""

    id: str
    names: list[str]  # Under which engines have served it.
    objects: int


def read_space(url: str) -> tuple[dict[str, Space], Space | None]:
    """Each segment by its address, and the lenders' disks together if any offloads. Raises OSError."""
    names = _SEGMENT_SIZE, _SEGMENT_USED, _DISK_SIZE, _DISK_USED
    text = "\n".join(line for line in _lines(f"{url}/metrics", 5) if line.startswith(names))
    values = {
        (sample.name, sample.labels.get("segment", "")): int(sample.value)
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    segments = {
        segment: Space(values.get((_SEGMENT_USED, segment), 0), size)
        for (name, segment), size in values.items()
        if name == _SEGMENT_SIZE and size
    }
    disk = Space(values.get((_DISK_USED, ""), 0), values.get((_DISK_SIZE, ""), 0))
    return segments, disk if disk.used_bytes or disk.capacity_bytes else None


def read_models(url: str) -> list[Model]:
    """The one with most objects first. Raises OSError."""
    objects: Counter[str] = Counter()
    names = defaultdict(list)
    for key in read_keys(url):
        if key.startswith(KEY_PREFIX):
            objects[unquote(key.removeprefix(KEY_PREFIX).partition("/")[0])] += 1
        elif key.startswith(NOTE_PREFIX):
            model, name = read_note(key)
            names[model].append(name)
    return [Model(model, sorted(names[model]), count) for model, count in objects.most_common()]


def read_keys(url: str) -> Iterator[str]:
    return _lines(f"{url}/get_all_keys", 30)


def _lines(url: str, seconds: float) -> Iterator[str]:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=seconds) as response:
            for line in response:
                yield line.decode(errors="replace").rstrip("\n")  # Other programs' keys can be any bytes.
    except http.client.HTTPException as error:
        raise OSError(f"it does not speak HTTP ({error!r})") from None
