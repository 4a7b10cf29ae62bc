"""Authentication of messages and tickets with the deployment's shared secret."""

import hmac
import os
from collections.abc import Mapping
from typing import Any

import msgspec

SECRET_VARIABLE = "ASCEND_KV_SECRET"
ADMIN_TOKEN_VARIABLE = "ASCEND_KV_ADMIN_TOKEN"  # Guards the proxy's admin port.


class Trust:
    """Signs and checks with the secret, on any thread. Without a secret, signatures are empty and everything passes."""

    def __init__(self, secret: str | None) -> None:
        self._key = os.fsencode(secret or "")

    @classmethod
    def from_environment(cls) -> "Trust":
        return cls(os.environ.get(SECRET_VARIABLE))

    @property
    def enabled(self) -> bool:
        return bool(self._key)

    def sign(self, purpose: str, data: bytes) -> bytes:
        """`purpose` keeps a signature for one kind of message from passing for another."""
        return hmac.digest(self._key, purpose.encode() + b"\0" + data, "sha256") if self._key else b""

    def verify(self, purpose: str, data: bytes, signature: bytes) -> bool:
        return not self._key or hmac.compare_digest(self.sign(purpose, data), signature)

    def sign_fields(self, purpose: str, fields: Mapping[str, Any]) -> str:
        return self.sign(purpose, msgspec.json.encode(fields, order="sorted")).hex()

    def verify_fields(self, purpose: str, fields: Mapping[str, Any], signature: str) -> bool:
        expected = self.sign_fields(purpose, fields)
        return not self._key or hmac.compare_digest(expected.encode(), signature.encode(errors="replace"))
