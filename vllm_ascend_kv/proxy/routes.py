"""The engines' routes that the proxy has. Any other, such as /sleep or /collective_rpc, is out of clients' reach."""

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
_BATCH, _SAGEMAKER = f"{CHAT}/batch", "/invocations"

HANDED_OFF = (COMPLETIONS, CHAT, RESPONSES, MESSAGES)
# Their bodies are forms, which pass unread.
UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations")
# One engine that can prefill serves these alone.
COMPUTED_ALONE = (
    *(_BATCH, _SAGEMAKER, "/cohere/v2/chat", "/generative_scoring", "/v1/decisions", *UPLOADS),
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/score", "/v1/score"),
    *("/rerank", "/v1/rerank", "/v2/rerank"),
)
# These do not run the model, so any engine will do.
LOOK_UPS = ("/v1/models", "/version", "/tokenizer_info")
CONVERSIONS = (
    *("/tokenize", "/detokenize", f"{MESSAGES}/count_tokens", f"{COMPLETIONS}/derender", f"{CHAT}/derender"),
    *(f"{route}/render" for route in HANDED_OFF),
)
STORED_RESPONSE = RESPONSES + r"/{id:[\w-]+}"

# Their answers have `choices`, each with a `finish_reason`.
WITH_CHOICES = (COMPLETIONS, CHAT, _BATCH, _SAGEMAKER)

# The admin port sends these to every engine.
RESET_PREFIX_CACHE = "/reset_prefix_cache"
BROADCAST = (RESET_PREFIX_CACHE, "/v1/load_lora_adapter", "/v1/unload_lora_adapter")
