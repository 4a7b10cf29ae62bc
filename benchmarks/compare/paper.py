"""When layerwise beats pull, on paper."""


def exposed(prefill, transfer, layers):
    """The time that a hand-off adds to the prefill. A pull is a hand-off of one layer."""
    return max(prefill, transfer) + min(prefill, transfer) / layers - prefill


LINK_BYTES_PER_SECOND = 200e9 / 8
SUSTAINED_FLOPS = 150e12  # For each device. An assumption, as is a prefill of two operations a parameter and token.
# Layers, KV bytes a token in bfloat16, active parameters.
MODELS = {"DeepSeek-V3": (61, 61 * (512 + 64) * 2, 37e9), "Qwen3-32B": (64, 64 * 2 * 8 * 128 * 2, 32.8e9)}


def predictions():
    """Rows of model, devices for each link, P's cache hits, tokens/s, transfer / prefill, and layerwise / pull."""
    for name, (layers, token_bytes, parameters) in MODELS.items():
        for devices, hits in ((1, 0), (8, 0), (8, 0.9)):
            rate = devices * SUSTAINED_FLOPS / (2 * parameters) / (1 - hits)
            ratio = token_bytes * rate / LINK_BYTES_PER_SECOND
            yield name, devices, hits, rate, ratio, (1 + exposed(1, ratio, layers)) / (1 + exposed(1, ratio, 1))
