import pytest

from vllm_ascend_kv.options.connectors import StoreOptions, parse_options
from vllm_ascend_kv.options.mooncake_json import PoolSettings, pool_settings
from vllm_ascend_kv.options.parsing import OptionError

PLAIN = """{
    "metadata_server": "P2PHANDSHAKE",
    "protocol": "ascend",
    "master_server_address": "10.0.0.1:50088",
    "global_segment_size": 1073741824
}
"""
EXPECTED = PoolSettings("10.0.0.1:50088", protocol="ascend", global_segment_size=1 << 30)


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(content, **options):
        (tmp_path / "mooncake.json").write_bytes(content.encode() if isinstance(content, str) else content)
        monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
        return pool_settings(parse_options(StoreOptions, options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        *(PLAIN.encode(encoding) for encoding in ("utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")),
        *(PLAIN.replace("{", "{ // 内存池").encode(encoding) for encoding in ("gbk", "shift_jis", "utf-8")),
        PLAIN.replace("824", "824 # größer").encode("latin-1"),
        PLAIN.replace("{", '{"//": "a # b", "": [1, {"a": "b:c",},], "a note" /* why */ : 1.5e3,'),
        PLAIN.replace('"ascend",', '"ascend"'),
        PLAIN.replace("{", '{"master_server_addr": "outranked:1",'),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("ascend", " Ascend").replace("P2PHANDSHAKE", "p2phandshake"),
        PLAIN.replace("{", '{ // the "pool"\n# more\n/* and\nmore */').replace("\n", "\r"),
        PLAIN.replace("1073741824", '"1GB",'),
        PLAIN.replace("1073741824", '"1 GiB"'),
        PLAIN.replace("1073741824", '"1073741824", "device_name": null, "use_ascend_direct": true'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"protocol":', '"protocol"', "line 3, column 16: Expecting ':'"),
        ('"ascend",', '"ascend", "ssd_offload_path": /mnt/x,', "line 3: expected .* text in quotes"),
        ('"ascend",', '"ascend", "local_hostname": a, "tenant_id": "b",', "line 3: expected .* text in quotes"),
        ('"ascend",', '"ascend", "other": [a,\n],', "line 3: expected .* text in quotes"),
        ("1073741824", "1,073,741,824", "line 5"),
        ('"protocol"', ';"protocol"', "line 3: expected a key in plain double quotes"),
        ('"protocol"', "\u201cmode\u201d", "line 3: expected a key in plain double quotes"),
        ('"protocol"', '/* "protocol"', "line 3: a comment or string is never closed"),
        ('"protocol"', '// "protocol": "tcp",\n"protocol": 5, "other"', "line 4: 'protocol' cannot be 5"),
        ("}", "", "line 7"),
        pytest.param(PLAIN, "// nothing", "line 1: the file must hold one JSON object", id="empty"),
        ("1073741824", '"1,5GB"', "line 5: 'global_segment_size' cannot be '1,5GB'"),
        ("1073741824", "-1", "line 5: 'global_segment_size' cannot be -1"),
        ("global_segment_size", "global_segement_size", "line 5.*did you mean 'global_segment_size'"),
        ('"ascend"', '"ascend."', "line 3: 'ascend.' is not a protocol"),
        (":50088", "", "line 4: the pool's master must be given as HOST:PORT"),
        ('"ascend",', '"ascend", "protocol": "tcp",', "line 3: 'protocol' is given again"),
        pytest.param('"ascend"', "[" * 10_000 + "]" * 10_000, "cannot be read as JSON", id="deep"),
        pytest.param("1073741824", "9" * 400, "line 5: 'global_segment_size' cannot be 999", id="400 digits"),
        pytest.param("1073741824", "9" * 5000, "cannot be read as JSON", id="5000 digits"),
        ('"P2PHANDSHAKE"', '"\\ud800"', "line 2: 'metadata_server' cannot be"),
        ("10.0.0.1:50088", "pool..:1", "line 4: the pool's master must be given as HOST:PORT"),
        ("10.0.0.1:50088", "", "has no 'master_server_address'"),
    ],
)
def test_a_mistake_names_its_line(read, old, new, message):
    with pytest.raises(OptionError, match=message):
        read(PLAIN.replace(old, new))


def test_a_value_is_never_decoded_by_a_guess(read):
    text = PLAIN.replace("{", '{"ssd_offload_path": "/数据",')
    assert read(text.encode() + b"// caf\xe9").ssd_offload_path == "/数据"
    with pytest.raises(OptionError, match="line 1: 'ssd_offload_path' has bytes that are not UTF-8"):
        read(text.encode("gbk"))


def test_a_masters_name_may_end_in_a_dot(read):
    assert read(PLAIN.replace("10.0.0.1", "pool.example.")).master_server_address == "pool.example.:50088"


def test_vllms_spelling(read):
    text = '{"mode": "standalone-store", "master_server_address": "pool:1", "metadata_server": "http://pool:2/m"}'
    assert read(text) == PoolSettings("pool:1", "http://pool:2/m")


def test_options_outrank_variables_which_outrank_the_file(read, monkeypatch):
    monkeypatch.setenv("MOONCAKE_MASTER", "variable:1")
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "2GB")
    settings = read(PLAIN)
    assert (settings.master_server_address, settings.global_segment_size) == ("variable:1", 2 << 30)
    settings = read(PLAIN, master="[::1]:2", segment_size=0)
    assert (settings.master_server_address, settings.global_segment_size) == ("[::1]:2", 0)


def test_there_is_no_pool_unless_one_is_named():
    assert pool_settings(StoreOptions()) is None
    with pytest.raises(OptionError, match="needs a pool"):
        pool_settings(parse_options(StoreOptions, {"segment_size": "1GB"}))
    with pytest.raises(OptionError, match="'backend' cannot be 'memcache'"):
        parse_options(StoreOptions, {"backend": "memcache"})


def test_masters_may_be_found_through_etcd(read):
    address = "etcd://one:2379;[::1]:2379"
    assert read(f'{{"master_server_address": "{address}"}}').master_server_address == address
    for wrong in ("etcd://", "etcd://one", "etcd://one:1,two:2", "etcd://one:1;", "redis://one:1"):
        with pytest.raises(OptionError, match="line 1: masters in high-availability mode must be given as etcd://HOST"):
            read(f'{{"master_server_address": "{wrong}"}}')
