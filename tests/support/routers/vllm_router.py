"""vllm-router in front of one P and one D, started as a `Metaserver` is."""

from harness.serving.vllm_router import running_vllm_router


def vllm_router(prefill_url, decode_url):
    return running_vllm_router([prefill_url], [decode_url])
