"""Variants of the tiny models that context parallelism needs."""

import json
import shutil
import tempfile
from pathlib import Path

from harness.serving.models import MODELS, SMALL_VOCAB_SIZE, model_path
from tests.support.models.variants import VARIANTS


def one_kv_head(name):
    """With GQA, DCP divides tokens only among ranks that would hold the same head."""
    return _variant(name, "one-kv-head", _keep_one_kv_head)


def hybrid_with_one_kv_head(checkpoint):
    """A change for `VARIANTS`, to "gdn" in the form that vLLM 0.23 takes."""
    VARIANTS["gdn-as-released"][1](checkpoint)
    _keep_one_kv_head(checkpoint.config["text_config"], checkpoint.weights)


def shared_indexer():
    """Sparse attention whose later layers have no indexer and use the first's choice of tokens, as in GLM-5.2.

    That choice depends only on the embeddings, so it is the same however ranks round their sums. It has an MTP layer.
    """
    from safetensors.torch import load_file

    def edit(config, weights):
        with_draft = load_file(Path(model_path("mla-mtp", vocab_size=SMALL_VOCAB_SIZE), "model.safetensors"))
        weights |= {key: weight for key, weight in with_draft.items() if ".layers.4." in key}
        config |= {key: MODELS["mla-mtp"][key] for key in ("num_nextn_predict_layers", "first_k_dense_replace")}
        later = config["num_hidden_layers"] - 1
        config |= {"index_topk_pattern": "F" + "S" * later, "indexer_types": ["full", *["shared"] * later]}
        for key in [key for key in weights if ".indexer." in key and ".layers.0." not in key]:
            weight = weights.pop(key)
            if ".layers.3." in key:
                weights[key.replace(".layers.3.", ".layers.4.")] = weight

    return _variant("sfa", "shared-indexer-mtp", edit)


def _keep_one_kv_head(config, weights):
    config["num_key_value_heads"] = 1
    for key in [key for key in weights if key.endswith(("k_proj.weight", "v_proj.weight"))]:
        weights[key] = weights[key][: config["head_dim"]].clone()


def _variant(name, suffix, edit):
    from safetensors.torch import load_file, save_file

    original = Path(model_path(name, vocab_size=SMALL_VOCAB_SIZE))
    folder = original.with_name(f"{original.name}-{suffix}")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=original.parent) as scratch:
            copy = shutil.copytree(original, Path(scratch, "model"))
            config, weights = json.loads((copy / "config.json").read_text()), load_file(original / "model.safetensors")
            edit(config, weights)
            save_file(weights, copy / "model.safetensors", {"format": "pt"})
            (copy / "config.json").write_text(json.dumps(config, indent=1))
            copy.rename(folder)
    return str(folder)
