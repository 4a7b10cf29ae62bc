"""The vLLM releases whose CPU worker this platform is written for."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

SUPPORTED = ("0.23", "0.35")


@contextmanager
def naming_supported_releases() -> Iterator[None]:
    """Another release may well work, so it is not refused. But a kernel or name that it lacks is put down to it."""
    try:
        yield
    except (AttributeError, ImportError, NotImplementedError, TypeError) as error:
        version = metadata.version("vllm")
        if ".".join(version.split(".")[:2]) in SUPPORTED:
            raise
        raise RuntimeError(
            f"The CPU platform cannot run this on vLLM {version} ({error}). It supports vLLM {' and '.join(SUPPORTED)}"
        ) from error
