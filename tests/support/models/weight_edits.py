"""A worker extension that pushes weights into the model, as RL frameworks do."""

from pathlib import Path

from safetensors.torch import load_file


class WeightEdits:
    def load_scaled_values(self):
        """Changes one part of one fused tensor."""
        name = "model.layers.1.self_attn.v_proj.weight"
        weight = load_file(Path(self.model_config.model, "model.safetensors"))[name]
        self.get_model().load_weights([(name, weight * 2)])
