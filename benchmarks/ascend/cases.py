"""The models' KV geometry, and the loads that are put on each."""

from dataclasses import dataclass

TOKENS = 8192
BLOCK_TOKENS = 128
AT_ONCE = 16
GDN_KEY_HEADS, GDN_VALUE_HEADS = 8, 16  # Qwen3.5-35B-A3B's on a rank of TP 2.

_COMMON = {"intermediate_size": 16, "vocab_size": 512, "max_position_embeddings": 2 * TOKENS, "dtype": "bfloat16"}


@dataclass(frozen=True)
class Case:
    """The slice of a deployment that one rank of D sees: its heads, and the ranks of P that hold them."""

    name: str
    layers: int
    heads: int  # KV heads on the rank of D. 0 means MLA.
    prefill_ranks: int = 1
    is_dense: bool = False  # See engines/dense_cache.py.
    prefill_dcp: int = 1
    is_c8: bool = False  # D's cache is int8.
    is_hybrid: bool = False  # Three layers in four are GDN, and attention's heads are twice as wide.

    @property
    def token_bytes(self) -> int:
        layers = self.layers // 2 if self.is_hybrid else self.layers
        return layers * 2 * (self.heads * 2 * 128 if self.heads else 512 + 64)

    def request_bytes(self, tokens: int) -> int:
        """In the model's dtype. A GDN layer has a state in float32, and three rows of Q, K and V."""
        state = (GDN_VALUE_HEADS * 128 * 128 * 4 + 3 * (2 * GDN_KEY_HEADS + GDN_VALUE_HEADS) * 128 * 2) * self.is_hybrid
        return tokens * self.token_bytes + self.layers * 3 // 4 * state

    @property
    def blocks(self) -> int:
        """Ample, so that no contender holds a request back. A hybrid's blocks are as large as a state."""
        return (2 * AT_ONCE + 2) * (16 if self.is_hybrid else TOKENS // BLOCK_TOKENS)

    def files(self) -> dict[str, dict]:
        """The model's JSON files, by name."""
        files = {"config.json": self._model_config()}
        if self.is_c8:  # ModelSlim's description, in which only the cache is quantised.
            linear = [f"self_attn.{kind}_proj" for kind in "qkvo"] + [
                f"mlp.{kind}_proj" for kind in ("gate", "up", "down")
            ]
            layers = [f"model.layers.{layer}" for layer in range(self.layers)]
            weights = ["model.embed_tokens", "lm_head", *(f"{layer}.{name}" for layer in layers for name in linear)]
            files["quant_model_description.json"] = {
                "kv_cache_type": "C8",
                **{f"{name}.weight": "FLOAT" for name in weights},
                **{f"{layer}.self_attn.k_proj.kv_cache_scale": "C8" for layer in layers},
            }
        return files

    def _model_config(self) -> dict:
        """This cache, with as few weights as will do."""
        if self.heads:
            model = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "hidden_size": 16, "head_dim": 128}
            model |= {"num_attention_heads": 2 * self.heads, "num_key_value_heads": self.heads}
        else:
            model = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
            model |= {"hidden_size": 1024}  # With less, vllm-ascend denies its V2 connector the newer MLA page.
            model |= {
                "num_attention_heads": self.prefill_ranks,
                "num_key_value_heads": 1,
                "first_k_dense_replace": self.layers,
            }
            model |= {"q_lora_rank": 48, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
            model |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
        if self.is_hybrid:
            model |= {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "head_dim": 256}
            model |= {"layer_types": [*["linear_attention"] * 3, "full_attention"] * (self.layers // 4)}
            model |= {"linear_num_key_heads": GDN_KEY_HEADS, "linear_num_value_heads": GDN_VALUE_HEADS}
            model |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32"}
        return {**_COMMON, **model, "num_hidden_layers": self.layers}


CASES = (
    Case("deepseek-v3", 61, 0),
    Case("qwen3-32b-tp4", 64, 2),
    Case("qwen3-32b-tp8", 64, 1),
    Case("qwen3-32b-tp8to4", 64, 2, prefill_ranks=2),
    Case("deepseek-v3-dcp2to1", 61, 0, prefill_ranks=2, prefill_dcp=2),
    Case("qwen3.5-35b-tp4to2", 40, 1, prefill_ranks=2, is_hybrid=True),
    Case("qwen3-32b-tp4-c8", 64, 2, is_c8=True),
)


@dataclass(frozen=True)
class Load:
    """Requests that P prefills in one step."""

    requests: int
    fragmented: bool
    tokens: int = TOKENS
    pace: float = 0.0  # Seconds from one layer to the next.
    moves_bytes: bool = False
    has_pattern: bool = False  # For a store: the bytes are known values and are compared. Otherwise they are zero.

    @property
    def cache(self) -> str:
        return "fragmented" if self.fragmented else "fresh"
