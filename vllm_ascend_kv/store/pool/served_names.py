"""The notes by which engines tell the operator under which name they serve a model.

A note says everything in its key, since a master lists keys to anyone, whereas reading a value takes a transport.
"""

from urllib.parse import quote, unquote

from vllm_ascend_kv.store.pool.objects import KEY_PREFIX

NOTE_PREFIX = "ascend-kv/names/"


def note_key(object_key: str, served_name: str) -> str:
    """The note for the model that the object belongs to."""
    model = object_key.removeprefix(KEY_PREFIX).partition("/")[0]
    return f"{NOTE_PREFIX}{model}/{quote(served_name, safe='', errors='replace')}"


def read_note(key: str) -> tuple[str, str]:
    """The model's id and its served name."""
    model, _, served_name = key.removeprefix(NOTE_PREFIX).partition("/")
    return unquote(model), unquote(served_name)
