"""The hand-off protocol between a prefill engine (P) and a decode engine (D).

    offers      P's scheduler   Which requests' KV is on offer, and when their blocks may be freed
    claims      D's scheduler   Whether P has a request's KV, before D allocates blocks for it
    announcer   P's workers     Tells D's workers which layers are computed
    loader      D's workers     Reads those layers, with one `load.Load` for each request

These state machines do no I/O, take no locks and are given the time, so a test can drive them through any schedule.
`connectors/handoff/` supplies their threads, locks and sockets.
"""
