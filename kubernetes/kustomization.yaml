# These manifests have not met a cluster. See docs/kubernetes.md, which also creates the Secret `ascend-kv`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ascend-kv
resources:
  - prefill.yaml
  - decode.yaml
  - proxy.yaml
  - pool.yaml
  - network-policy.yaml
images:
  - name: vllm-ascend-kv
    newName: vllm-ascend-kv  # What you built from the Dockerfile, and pushed.
    newTag: 0.1.0
# The engines' variables. The generated name has a digest of them, so a change here restarts the engines.
configMapGenerator:
  - name: engines
    literals:
      - MODEL=/models/Qwen3-8B  # A folder on the claim `models`.
      - SERVED_MODEL_NAME=Qwen3-8B
      - HCCL_INTRA_ROCE_ENABLE=1  # How an A2 or A3 reaches the pool. docs/store.md has the other ways.
