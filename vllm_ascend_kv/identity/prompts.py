"""What, beside its tokens and the engine's fingerprint, decides one request's KV."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch


class PromptAdapter(Protocol):
    """The fields of vLLM's `LoRARequest` that this package reads."""

    @property
    def lora_name(self) -> str: ...
    @property
    def lora_path(self) -> str: ...


class MediaPosition(Protocol):
    """The fields of vLLM's `PlaceholderRange` that this package reads."""

    @property
    def offset(self) -> int: ...
    @property
    def length(self) -> int: ...


class MediaFeature(Protocol):
    """The fields of vLLM's `MultiModalFeatureSpec` that this package reads."""

    @property
    def identifier(self) -> str: ...
    @property
    def mm_position(self) -> MediaPosition: ...


class PromptRequest(Protocol):
    """The fields of vLLM's `Request` that decide its KV, for the packages that do not import vLLM."""

    @property
    def request_id(self) -> str: ...
    @property
    def all_token_ids(self) -> Sequence[int]: ...
    @property
    def num_tokens(self) -> int: ...
    @property
    def num_prompt_tokens(self) -> int: ...
    @property
    def prompt_embeds(self) -> torch.Tensor | None: ...
    @property
    def prompt_is_token_ids(self) -> Sequence[bool] | None: ...
    @property
    def resumable(self) -> bool: ...
    @property
    def mm_features(self) -> Sequence[MediaFeature]: ...
    @property
    def lora_request(self) -> PromptAdapter | None: ...
    @property
    def cache_salt(self) -> str | None: ...


class Media(NamedTuple):
    """An image, a sound or a video in the prompt."""

    offset: int
    length: int
    identifier: str


@dataclass(eq=False)
class RequestScope:
    """Everything about a request, beside its tokens, that must agree before it may use another's KV.

    The hand-off digests it with the prompt, and the store starts each chain of block keys from it.
    """

    salt: str | None = None
    adapter: str | list[str] | None = None  # What identifies the LoRA adapter, usually a digest of its content.
    media_names: dict[str, str] = field(
        default_factory=dict
    )  # Replace those of vLLM's identifiers that omit something.
    shifts_positions: bool = False  # By `mrope_position_delta`, which stands in for media that the request lacks.
    is_outdated: bool = False  # The weights or the adapter have been replaced since the request arrived.
    first_release: "RequestScope | None" = None  # The scope in our first release's pool keys, if that differs.


def scope_of(request: PromptRequest) -> RequestScope:
    """The scope that the engine gave the request, or else what the request alone says."""
    if scope := getattr(request, "ascend_kv_scope", None):
        return scope
    lora = request.lora_request
    return RequestScope(request.cache_salt, ascii((lora.lora_name, lora.lora_path)) if lora else None)


def media_of(request: PromptRequest, scope: RequestScope) -> list[Media]:
    """The prompt's media, under names that cover all that decides their KV."""
    names = scope.media_names
    return [
        Media(item.mm_position.offset, item.mm_position.length, names.get(item.identifier, item.identifier))
        for item in request.mm_features
    ]


def prompt_digest(request: PromptRequest) -> str:
    """Covers every input that decides the prompt's KV. The part for the media, if there are any, follows a plus."""
    scope = scope_of(request)
    digest = hashlib.sha256(ascii((request.num_prompt_tokens, scope.adapter, scope.salt)).encode())
    digest.update(np.asarray(request.all_token_ids[: request.num_prompt_tokens], np.int64).tobytes())
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.contiguous().view(torch.uint8).numpy().tobytes())
        digest.update(bytes(request.prompt_is_token_ids or ()))
    text = digest.hexdigest()[:32]
    media = [tuple(item) for item in media_of(request, scope)]
    return f"{text}+{hashlib.sha256(ascii(media).encode()).hexdigest()[:32]}" if media else text


def lacks_media(digest: str, other: str) -> bool:
    """Whether two prompt digests are of the same tokens, but only `other` has media."""
    return other.startswith(f"{digest}+")
