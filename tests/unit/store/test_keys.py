import hashlib
import struct

from vllm_ascend_kv.identity.prompts import Media
from vllm_ascend_kv.store.keys import PrefixKeys

TOKENS = list(range(100, 113))
SCOPE = ["", None, None, 0]


def digests(tokens=TOKENS, lookahead=0, media=()):
    prefixes = PrefixKeys(0, 4, lookahead, SCOPE, media)
    prefixes.extend(tokens)
    return [key.digest for key in prefixes.keys]


def test_digests_are_as_documented():
    first = hashlib.sha256(b'["",null,null,0]').digest() + struct.pack("<4q", *TOKENS[:4]) + b"[]"
    second = first + struct.pack("<4q", *TOKENS[4:8]) + b'[[5,6,"cat"]]'
    assert digests(media=[Media(5, 6, "cat")])[:2] == [hashlib.sha256(text).digest()[:16] for text in (first, second)]


def test_keys_do_not_depend_on_how_the_tokens_arrive():
    media = [Media(2, 3, "cat"), Media(9, 2, "dog")]
    prefixes = PrefixKeys(0, 4, 1, SCOPE, media)
    for count in range(len(TOKENS) + 1):
        prefixes.extend(TOKENS[:count])
        assert len(prefixes.keys) == max(0, count - 1) // 4
    assert [key.digest for key in prefixes.keys] == digests(lookahead=1, media=media)


def test_an_image_changes_its_own_block_and_every_later_one():
    cat, dog = (digests(media=[Media(7, 2, name)]) for name in ("cat", "dog"))
    assert [a == b for a, b in zip(cat, dog, strict=True)] == [True, False, False]
