"""The manifests fit Kubernetes's schemas, our commands and each other. tests/e2e/test_kubernetes.py runs them."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import typer
from yarl import URL

from tests.support.manifests import FILES, FOLDER, KUSTOMIZATION, OBJECTS, ROOT, WORKLOADS, Pod, of_kind
from vllm_ascend_kv import cli
from vllm_ascend_kv.options.connectors import handoff_options, store_options
from vllm_ascend_kv.options.mooncake_json import split_master

ENGINES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def validate(version, *files):
    command = [sys.executable, "-m", "kubernetes_validate", "--strict", "--kubernetes-version", version, *files]
    env = os.environ | {"PYTHONPATH": str(ROOT / ".venv" / "kubernetes-validate")}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


@pytest.mark.parametrize("version", ["1.25", "1.37"])
def test_every_object_fits_the_schemas(version):
    assert {*FILES, FOLDER / "kustomization.yaml"} == set(FOLDER.glob("*.yaml"))
    result = validate(version, *FILES)
    # A kind without a schema is only a warning, hence the count.
    assert result.returncode == 0 and result.stdout.count(" passed ") == len(OBJECTS), result.stdout


def test_a_misspelt_field_does_not(tmp_path):
    (path := tmp_path / "pool.yaml").write_text((FOLDER / "pool.yaml").read_text().replace("periodSec", "periodsec"))
    result = validate("1.37", path)
    assert result.returncode == 1 and "periodseconds" in result.stdout


def our_flags(pod):
    program, name, *arguments = pod.args
    assert program == "ascend-kv"
    return typer.main.get_command(cli.app).commands[name].make_context(name, arguments).params


def options_of(engine):
    handoff, store = (SimpleNamespace(**connector) for connector in engine.connectors)
    return handoff_options(handoff), store_options(store)


@pytest.mark.parametrize("name", ENGINES)
def test_the_connectors_accept_an_engines_options(name):
    pod = Pod(name)
    handoff, store = options_of(pod)
    assert pod.connectors[0]["kv_role"] == ENGINES[name]
    assert len(handoff.port_range()) >= 1 + 2 * int(pod.flag("--tensor-parallel-size"))
    assert store.segment_size  # The master lends nothing.


@pytest.mark.full
@pytest.mark.both_vllms
@pytest.mark.parametrize("name", ENGINES)
def test_vllm_accepts_an_engines_arguments(name):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    pod, parser = Pod(name), FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    assert pod.args[0] == "vllm"
    flags = parser.parse_args(pod.args[1:])
    assert flags.port == pod.ports["http"]
    assert flags.kv_transfer_config.kv_role == ENGINES[name]
    assert flags.tensor_parallel_size == pod.container["resources"]["limits"]["huawei.com/Ascend910"]


def selects(selector, pod):
    expressions = selector.get("matchExpressions", [])
    assert all(each["operator"] == "In" for each in expressions)
    has_labels = selector["matchLabels"].items() <= pod.labels.items()
    return has_labels and all(pod.labels[each["key"]] in each["values"] for each in expressions)


def reached_at(host, port):
    """The workloads behind a Service's port, each with the port of its container."""
    service = of_kind("Service")[host]
    (target,) = (each["targetPort"] for each in service["ports"] if each["port"] == port)
    pods = {name: Pod(name) for name in WORKLOADS}
    return {name: pod.ports[target] for name, pod in pods.items() if service["selector"].items() <= pod.labels.items()}


def test_names_and_ports_lead_to_the_right_containers():
    proxy, pool = our_flags(Pod("proxy")), our_flags(Pod("pool"))
    assert reached_at("proxy", 8000) == {"proxy": proxy["port"]}
    assert Pod("pool").ports["metrics"] == pool["metrics_port"]
    for name in ENGINES:
        (url,) = map(URL, proxy[name])
        assert url.scheme == "dns+http" and of_kind("Service")[url.host]["clusterIP"] == "None"
        assert reached_at(url.host, url.port) == {name: url.port}  # A headless Service maps no ports.
        assert reached_at(*split_master(options_of(Pod(name))[1].master)) == {"pool": pool["port"]}
    assert {Pod(name).container["image"] for name in WORKLOADS} == {each["name"] for each in KUSTOMIZATION["images"]}


def may_connect(source, name, port):
    """`source` is a workload, or the labels of another namespace."""

    def is_peer(peer):
        if isinstance(source, dict):
            return "namespaceSelector" in peer and peer["namespaceSelector"]["matchLabels"].items() <= source.items()
        return "podSelector" in peer and selects(peer["podSelector"], Pod(source))

    def has_port(rule):
        return "ports" not in rule or any(p["port"] <= port <= p.get("endPort", p["port"]) for p in rule["ports"])

    (policy,) = (each for each in of_kind("NetworkPolicy").values() if selects(each["podSelector"], Pod(name)))
    return any(has_port(rule) and any(map(is_peer, rule["from"])) for rule in policy["ingress"])


def test_the_network_policy_admits_who_needs_each_port_and_nobody_else():
    sources = {name: name for name in WORKLOADS}
    sources |= {"client": {"ascend-kv/client": "true"}, "prometheus": {"ascend-kv/monitoring": "true"}, "stranger": {}}

    def admitted(name, port):
        return {label for label, source in sources.items() if may_connect(source, name, port)}

    proxy, mooncake_ports = our_flags(Pod("proxy")), (15000, 20000)
    assert admitted("proxy", proxy["port"]) == {"client", "prometheus"}
    assert admitted("proxy", proxy["callback_port"]) == {*ENGINES}
    assert admitted("proxy", proxy["admin_port"]) == set()
    assert admitted("pool", our_flags(Pod("pool"))["port"]) == {*ENGINES}
    for name in ENGINES:
        control = options_of(Pod(name))[0].port_range()
        assert admitted(name, Pod(name).ports["http"]) == {*ENGINES, "proxy", "prometheus"}
        assert admitted(name, control[0]) == admitted(name, control[-1]) == {*ENGINES, "proxy"}
        assert all(admitted(name, port) == {*ENGINES} for port in mooncake_ports)


@pytest.mark.parametrize(
    ("name", "drain_flag"),
    [("prefill", "--shutdown-timeout"), ("decode", "--shutdown-timeout"), ("proxy", "--drain-seconds")],
)
def test_a_pod_has_the_secret_and_time_to_drain(name, drain_flag):
    pod = Pod(name)
    assert pod.env["ASCEND_KV_SECRET"] == "the-secret"
    _, pause = pod.container["lifecycle"]["preStop"]["exec"]["command"]
    assert int(pause) + int(pod.flag(drain_flag)) < pod.spec["terminationGracePeriodSeconds"]
    assert WORKLOADS[name]["replicas"] > of_kind("PodDisruptionBudget")[name]["maxUnavailable"]
