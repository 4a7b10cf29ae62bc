"""`ascend-kv proxy`: vLLM's HTTP API in front of prefill engines (P) and decode engines (D).

`server` accepts a request, and `attempts` tries it on the engines that `routing` picks from the `fleet`. In a
`handoff`, `callback` and `pairing` give D the address of P's scheduler, and `relay` passes D's answer to the client.
`admin` and `discovery` change the fleet, and `health` watches it.

All of it runs on one asyncio event loop, so nothing is locked. It imports neither vLLM nor PyTorch.
"""
