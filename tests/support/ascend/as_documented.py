"""Engines of an `ExactModel` as vllm-ascend's guides start them: under the name MooncakeConnectorV2, taken over."""

from tests.support.ascend import guides


def documented(model, role, *flags, env=None, **settings):
    config = guides.config("MooncakeConnectorV2", role, kv_port=30000 if role == "producer" else 30100)
    return model.engine(config, "--enable-prefix-caching", *flags, env=guides.TAKE_OVER | (env or {}), **settings)
