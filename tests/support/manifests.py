"""Reads kubernetes/, and works out each container's variables and arguments as the kubelet does."""

import json
import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
FILES = [FOLDER / name for name in KUSTOMIZATION["resources"]]
OBJECTS = [each for path in FILES for each in yaml.safe_load_all(path.read_text())]
CONFIG_MAPS = {
    each["name"]: dict(literal.split("=", 1) for literal in each["literals"])
    for each in KUSTOMIZATION["configMapGenerator"]
}
# The Secret has the keys that the docs tell the operator to create.
_GUIDE = (ROOT / "docs" / "kubernetes.md").read_text()
SECRETS = {
    re.search(r"create secret generic (\S+)", _GUIDE)[1]: {
        key: f"the-{key}" for key in re.findall(r"--from-literal=([\w-]+)=", _GUIDE)
    }
}


def of_kind(*kinds):
    return {each["metadata"]["name"]: each["spec"] for each in OBJECTS if each["kind"] in kinds}


WORKLOADS = of_kind("Deployment", "StatefulSet")


class Pod:
    """A pod of the workload `name`, at the address `ip`."""

    def __init__(self, name, ip="127.0.0.1"):
        template = WORKLOADS[name]["template"]
        self.spec, self.labels = template["spec"], template["metadata"]["labels"]
        (self.container,) = self.spec["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        self.env = {}
        for source in self.container.get("envFrom", []):
            self.env |= CONFIG_MAPS[source["configMapRef"]["name"]]
        for variable in self.container["env"]:
            match variable:
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    value = ip
                case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                    value = SECRETS[secret][key]
                case _:
                    value = self._expanded(variable["value"])
            self.env[variable["name"]] = value
        self.args = [self._expanded(argument) for argument in self.container["args"]]

    def flag(self, name):
        (value,) = (argument.partition("=")[2] for argument in self.args if argument.startswith(f"{name}="))
        return value

    @property
    def connectors(self):
        """An engine's hand-off and store."""
        config = json.loads(self.args[self.args.index("--kv-transfer-config") + 1])
        return config["kv_connector_extra_config"]["connectors"]

    def _expanded(self, text):
        return re.sub(r"\$\((\w+)\)", lambda match: self.env[match[1]], text)
