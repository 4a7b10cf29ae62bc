"""The models' KV geometry, and the loads that are put on each."""

from dataclasses import dataclass

TOKENS = 8192
BLOCK_TOKENS = 128
AT_ONCE = 16

_COMMON = {"intermediate_size": 16, "vocab_size": 512, "max_position_embeddings": 2 * TOKENS, "dtype": "bfloat16"}


@dataclass(frozen=True)
class Case:
    """The slice of a deployment that one rank of D sees: its heads, and the ranks of P that hold them."""

    name: str
    layers: int
    heads: int  # KV heads on the rank of D. 0 means MLA.
    prefill_ranks: int = 1
    is_dense: bool = False  # See engines/dense_cache.py.

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * (self.heads * 2 * 128 if self.heads else 512 + 64)

    def model_config(self) -> dict:
        """A `config.json` with this cache, and as few weights as will do."""
        if self.heads:
            model = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "hidden_size": 16, "head_dim": 128}
            model |= {"num_attention_heads": 2 * self.heads, "num_key_value_heads": self.heads}
        else:
            model = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
            model |= {"hidden_size": 1024}  # With less, vllm-ascend denies its V2 connector the newer MLA page.
            model |= {"num_attention_heads": 1, "num_key_value_heads": 1, "first_k_dense_replace": self.layers}
            model |= {"q_lora_rank": 48, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
            model |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
        return {**_COMMON, **model, "num_hidden_layers": self.layers}


CASES = (
    Case("deepseek-v3", 61, 0),
    Case("qwen3-32b-tp4", 64, 2),
    Case("qwen3-32b-tp8", 64, 1),
    Case("qwen3-32b-tp8to4", 64, 2, prefill_ranks=2),
)


@dataclass(frozen=True)
class Load:
    """Requests that P prefills in one step."""

    requests: int
    fragmented: bool
    tokens: int = TOKENS
    pace: float = 0.0  # Seconds from one layer to the next.
    moves_bytes: bool = False

    @property
    def cache(self) -> str:
        return "fragmented" if self.fragmented else "fresh"
