import hashlib
import struct

from vllm_ascend_kv.identity.prompts import Media
from vllm_ascend_kv.memory.layout import CacheGroup
from vllm_ascend_kv.store.keys import PrefixKeys
from vllm_ascend_kv.store.policies import HitPolicy, Snapshot, Window

TOKENS = list(range(100, 113))
SCOPE = ["", None, None, 0]
FULL = HitPolicy(CacheGroup(4), 4)


def digests(tokens=TOKENS, lookahead=0, media=()):
    prefixes = PrefixKeys(0, FULL, 4, lookahead, SCOPE, media)
    prefixes.extend(tokens)
    return [key.digests for key in prefixes.keys.values()]


def test_digests_are_as_documented():
    first = hashlib.sha256(b'["",null,null,0]').digest() + struct.pack("<4q", *TOKENS[:4]) + b"[]"
    second = first + struct.pack("<4q", *TOKENS[4:8]) + b'[[5,6,"cat"]]'
    assert digests(media=[Media(5, 6, "cat")])[:2] == [hashlib.sha256(text).digest()[:16] for text in (first, second)]


def test_keys_do_not_depend_on_how_the_tokens_arrive():
    media = [Media(2, 3, "cat"), Media(9, 2, "dog")]
    prefixes = PrefixKeys(0, FULL, 4, 1, SCOPE, media)
    for count in range(len(TOKENS) + 1):
        prefixes.extend(TOKENS[:count])
        assert len(prefixes.keys) == max(0, count - 1) // 4
    assert [key.digests for key in prefixes.keys.values()] == digests(lookahead=1, media=media)


def test_an_image_changes_its_own_block_and_every_later_one():
    cat, dog = (digests(media=[Media(7, 2, name)]) for name in ("cat", "dog"))
    assert [a == b for a, b in zip(cat, dog, strict=True)] == [True, False, False]


def test_with_lookahead_an_image_belongs_to_the_block_that_first_sees_it():
    first = hashlib.sha256(b'["",null,null,0]').digest() + struct.pack("<5q", *TOKENS[:5]) + b'[[4,2,"cat"]]'
    second = first + struct.pack("<4q", *TOKENS[5:9]) + b"[]"
    found = digests(lookahead=1, media=[Media(4, 2, "cat")])
    assert found[:2] == [hashlib.sha256(text).digest()[:16] for text in (first, second)]


def test_every_policy_names_a_page_alike():
    tokens, media = list(range(50)), [Media(9, 2, "cat")]

    def keys(policy):
        prefixes = PrefixKeys(0, policy, 4, 1, SCOPE, media)
        prefixes.extend(tokens[:21])
        prefixes.extend(tokens)
        return {position: key.pages for position, key in prefixes.keys.items()}

    pages = digests(tokens, 1, media)
    assert keys(HitPolicy(CacheGroup(24), 24)) == {0: pages[:6], 1: pages[6:]}
    assert keys(Snapshot(CacheGroup(24, recurrent=True), 24)) == {0: [pages[5]], 1: [pages[11]]}
    assert keys(Window(CacheGroup(4, reach=5), 24)) == {at: [pages[at]] for at in (4, 5, 10, 11)}
