"""A connector that moves nothing and writes down what vLLM gives it, as JSON lines in the file named by `report`."""

import json

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


class ProbeConnector(KVConnectorBase_V1, SupportsHMA):
    def _report(self, **fields):
        with open(self._kv_transfer_config.kv_connector_extra_config["report"], "a") as file:
            print(json.dumps(fields), file=file)

    def register_kv_caches(self, kv_caches):
        for name, cache in kv_caches.items():
            parts = cache if isinstance(cache, tuple) else [cache]
            views = [{"shape": p.shape, "strides": p.stride(), "address": p.data_ptr()} for p in parts]
            self._report(hook="register", layer=name, parts=views)

    def wait_for_layer_load(self, layer_name):
        self._report(hook="wait", layer=layer_name)

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        self._report(hook="save", layer=layer_name)

    def start_load_kv(self, forward_context, **kwargs):
        pass

    def wait_for_save(self):
        pass

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pass

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None
