import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from vllm_ascend_kv.identity.weights import weights_identity

TENSORS = {f"layer.{index}": np.arange(index, index + 1000, dtype=np.float32) for index in range(4)}


def checkpoint(folder, tensors=TENSORS, files=1, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"rope_theta": 1, "_name_or_path": str(folder), **config}))
    for index in range(files):
        save_file(dict(list(tensors.items())[index::files]), folder / f"part-{index}.safetensors")
    return weights_identity(folder)


def test_replicas_match_under_any_path_and_split(tmp_path):
    assert (
        checkpoint(tmp_path / "a") == checkpoint(tmp_path / "b", files=3) == "c8e4f373dd830cc06f19c1d808b3d795"
    )  # Pool keys hold it.


@pytest.mark.parametrize("name", TENSORS)
def test_any_changed_tensor_changes_the_identity(tmp_path, name):
    assert checkpoint(tmp_path / "a/model") != checkpoint(tmp_path / "b/model", {**TENSORS, name: TENSORS[name] * 1.01})


def test_the_config_counts(tmp_path):
    assert checkpoint(tmp_path / "a") != checkpoint(tmp_path / "b", rope_theta=2)


def test_other_formats_are_sampled(tmp_path):
    identities = set()
    for content in (b"a" * 5000, b"b" * 5000):
        (tmp_path / "pytorch_model.bin").write_bytes(content)
        identities.add(weights_identity(tmp_path))
    assert len(identities) == 2


def test_missing_or_damaged_weights_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no weight files"):
        weights_identity(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(ValueError, match="is not a safetensors file"):
        weights_identity(tmp_path)
