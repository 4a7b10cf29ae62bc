"""`ascend-kv proxy`: the OpenAI API in front of prefill engines (P) and decode engines (D).

`server` accepts a request, `attempts` sends it to a P and a D of the `fleet`, `callback` and `pairing` give D the
address of P's scheduler, and `relay` passes D's answer to the client.

All of it runs on one asyncio event loop, so nothing is locked. It imports neither vLLM nor PyTorch.
"""
