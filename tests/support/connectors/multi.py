"""A configuration for `MultiConnector`, and a child to put beside ours."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA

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


def multi_config(*children):
    """The role and the failure policy are those of the hand-off among the children.

    Inside vllm-ascend the name selects its `AscendMultiConnector`.
    """
    handoff = next(child for child in children if "kv_load_failure_policy" in child)
    return {**handoff, "kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": list(children)}}
