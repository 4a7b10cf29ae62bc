"""vLLM's `MultiConnector`, and a stand-in with the habits of vllm-ascend 0.23's replacement for it."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

BYSTANDER = {"kv_connector": "Bystander", "kv_connector_module_path": __name__, "kv_role": "kv_both"}


class Bystander(KVConnectorBase_V1, SupportsHMA):
    """A cache that never hits."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _ignore(self, *arguments, **keywords):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore
    set_xfer_handshake_metadata_pp_aware = _ignore


class AscendMultiConnector(MultiConnector):
    """Only the child that won the lookup sees the blocks, and only one child may return parameters."""

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        winner = self._requests_to_connector.get(request.request_id)
        shares = {winner: (blocks, num_external_tokens)}
        for index, child in enumerate(self._connectors):
            child.update_state_after_alloc(request, *shares.get(index, (blocks.new_empty(), 0)))

    def request_finished_all_groups(self, request, block_ids):
        holds, params = zip(*(c.request_finished_all_groups(request, block_ids) for c in self._connectors), strict=True)
        returned = [each for each in params if each is not None]
        assert len(returned) <= 1
        self._requests_to_connector.pop(request.request_id, None)
        if sum(holds) > 1:
            self._extra_async_saves[request.request_id] = sum(holds) - 1
        return any(holds), next(iter(returned), None)


def multi_config(*children, ascend=False):
    """The role and the failure policy are those of the hand-off among the children."""
    handoff = next(child for child in children if "kv_load_failure_policy" in child)
    replacement = {"kv_connector": "AscendMultiConnector", "kv_connector_module_path": __name__} if ascend else {}
    extra = {"connectors": list(children)}
    return {**handoff, "kv_connector": "MultiConnector", "kv_connector_extra_config": extra, **replacement}
