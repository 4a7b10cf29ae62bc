"""Engines of an `ExactModel` as vllm-ascend's guides start them: under the name MooncakeConnectorV2, taken over."""

from tests.support.ascend import guides

ENV = {"ASCEND_KV_TAKE_OVER": "1"}


def documented(model, role, *flags, env=None, **settings):
    config = guides.config("MooncakeConnectorV2", role, kv_port=30000 if role == "producer" else 30100)
    return model.engine(config, "--enable-prefix-caching", *flags, env=ENV | (env or {}), **settings)
