groups:
  - name: vllm-ascend-kv
    rules:
      - alert: AscendKVWrongBytes
        expr: sum by (instance, cause) (ascend_kv_failures_total{cause=~"checksum|incompatible"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has refused KV ({{ $labels.cause }}); its log names the peer and the field"
      - alert: AscendKVLoadsFailing
        expr: sum by (instance, cause) (rate(ascend_kv_failures_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "KV transfers on {{ $labels.instance }} keep failing: {{ $labels.cause }}"
      - alert: AscendKVDecodeIsPrefilling
        expr: sum by (instance) (rate(ascend_kv_misses_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} computes prompts that P did not offer; compare their tokenizers and templates"
      - alert: AscendKVLeasesExpiring
        expr: sum by (instance) (rate(ascend_kv_expired_leases_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} prefills prompts that no decode engine collects"
      - alert: AscendKVHandoffSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(ascend_kv_exposed_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} waits over a second for KV after prefill; check the link with ascend-kv doctor"
      - alert: AscendKVNoEngine
        expr: sum by (instance, role) (ascend_kv_proxy_engine_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The proxy {{ $labels.instance }} has no healthy {{ $labels.role }} engine"
