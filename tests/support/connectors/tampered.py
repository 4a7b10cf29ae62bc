"""The layerwise connector with a fault on P, chosen by the text of the file that TAMPER_SWITCH names."""

import os
import time
from pathlib import Path

from vllm_ascend_kv import AscendKVLayerwiseConnector


class Tampered(AscendKVLayerwiseConnector):
    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        switch, chunks = Path(os.environ["TAMPER_SWITCH"]), self._get_connector_metadata().chunks
        fault = switch.read_text() if chunks and switch.exists() else ""
        if fault == "corrupt a block" and ".1." in layer_name:
            kv_layer[chunks[0].table.blocks[0][-2]] *= -1
        super().save_kv_layer(layer_name, kv_layer, attn_metadata, **kwargs)
        deadline = time.monotonic() + 60
        if fault == "wait for D before the last layer" and ".2." in layer_name:
            while Path(self._options.trace_file).read_text().count("received") < 3 and time.monotonic() < deadline:
                time.sleep(0.01)
        if fault == "crawl":
            time.sleep(0.1)
