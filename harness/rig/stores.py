"""Drives `RigEngine`s that have the store connector."""

from harness.rig.engine import RigEngine, expected_output, run


def store_engine(config, **settings):
    """Without vLLM's own prefix cache by default, so that every hit is the store's."""
    return RigEngine(config, **{"prefix_caching": False, **settings})


def store_scheduler(engine):
    connector = engine.scheduler.connector
    children = getattr(connector, "_connectors", [connector])
    return next(child._scheduler for child in children if type(child).__name__ == "AscendKVStoreConnector")


def settle(engine):
    """Run until the engine is idle and its writes to the pool have ended, for which vLLM 0.23 does not step."""
    run(engine)
    assert engine.used_blocks == 0
    while store_scheduler(engine).has_work:
        engine.submit([1], max_tokens=1)
        run(engine)
    assert store_scheduler(engine)._tier.index.num_held == 0


def serve(engine, prompt, max_tokens=3, **fields):
    """Check the answer, and return how many tokens came from the host tier and how many from the pool."""
    before = [engine.metric("tokens_total", path) for path in ("host", "pool")]
    request = engine.submit(prompt, max_tokens=max_tokens, **fields)
    settle(engine)
    lora = fields.get("lora_request")
    assert list(request.output_token_ids) == expected_output(prompt, max_tokens, lora.lora_name if lora else "")
    host, pool = (engine.metric("tokens_total", path) - n for path, n in zip(("host", "pool"), before, strict=True))
    if not engine.config.cache_config.enable_prefix_caching:
        assert engine.computed_tokens[request.request_id] == len(prompt) + max_tokens - 1 - host - pool
    return host, pool
