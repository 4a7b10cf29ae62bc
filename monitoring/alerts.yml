groups:
  - name: vllm-ascend-kv
    rules:
      # A cause's series begins at its first failure, in which `increase` sees no rise. The second half covers that.
      - alert: AscendKVWrongBytes
        expr: |
          sum by (instance, cause) (
            increase(ascend_kv_failures_total{cause=~"checksum|incompatible"}[15m]) > 0
            or
            ascend_kv_failures_total{cause=~"checksum|incompatible"} > 0 unless ascend_kv_failures_total offset 15m
          )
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
      # D always computes a prompt's last token, so a trickle of tiny prompts has a high share. Hence the floor.
      - alert: AscendKVDecodeComputesPrompts
        expr: |
          sum by (instance) (rate(vllm:prompt_tokens_by_source_total{source="local_compute"}[5m]))
            / (sum by (instance) (rate(vllm:prompt_tokens_by_source_total[5m])) > 10) > 0.25
          and on (instance) ascend_kv_engine_info{connector="handoff", role="kv_consumer"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The decode engine {{ $labels.instance }} computes over 25% of its prompt tokens itself"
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
      # Needs no proxy, and so also sees the proxy's own death. Our targets are those that have exported our metrics.
      - alert: AscendKVTargetDown
        expr: |
          max by (instance) (up) == 0
          and on (instance) (
            last_over_time(ascend_kv_engine_info[1d]) or last_over_time(ascend_kv_proxy_open_transfers[1d])
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The engine or proxy {{ $labels.instance }} does not answer Prometheus"

  - name: vllm-ascend-kv-proxy
    rules:
      # A role whose engines have all left has no series at all, so this starts from one that every proxy has.
      - alert: AscendKVNoEngine
        expr: |
          group by (instance, role) (
            label_replace(ascend_kv_proxy_open_transfers, "role", "prefill", "", "")
            or label_replace(ascend_kv_proxy_open_transfers, "role", "decode", "", "")
          )
          unless on (instance, role) ascend_kv_proxy_engine_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The proxy {{ $labels.instance }} has no healthy {{ $labels.role }} engine"
      # An average, so that an engine which keeps coming back for a moment counts too.
      - alert: AscendKVEngineDown
        expr: |
          max by (role, engine) (
            1 - avg_over_time(ascend_kv_proxy_engine_up[5m]) and ascend_kv_proxy_engine_up
          ) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} engine {{ $labels.engine }} is down; ascend-kv status PROXY_URL says why"
      - alert: AscendKVServerErrors
        expr: |
          sum by (instance) (rate(ascend_kv_proxy_requests_total{status=~"5.."}[5m]))
            / sum by (instance) (rate(ascend_kv_proxy_requests_total[5m])) > 0.02
        for: 6m  # Longer than the window, so that one burst does not page.
        labels: {severity: critical}
        annotations:
          summary: "The proxy {{ $labels.instance }} answers over 2% of its requests with 5xx"
      - alert: AscendKVTooManyRequests
        expr: |
          sum by (instance) (rate(ascend_kv_proxy_requests_total{status="429"}[5m]))
            / sum by (instance) (rate(ascend_kv_proxy_requests_total[5m])) > 0.02
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: "The proxy {{ $labels.instance }} answers over 2% of its requests with 429; add engines"
      - alert: AscendKVHandoffsMissing
        expr: |
          sum by (instance) (rate(ascend_kv_proxy_decode_computed_tokens_total[5m]))
            / sum by (instance) (rate(ascend_kv_proxy_prompt_tokens_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Behind {{ $labels.instance }}, D gets no KV for over 10% of the prompt tokens; the proxy's log says why"

  - name: vllm-ascend-kv-store
    rules:
      - alert: AscendKVPoolDown
        expr: max by (instance) (1 - avg_over_time(ascend_kv_pool_up[5m]) and ascend_kv_pool_up) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its pool, and computes the prefixes that it would load"
      - alert: AscendKVStoreDropping
        expr: |
          sum by (instance, path) (rate(ascend_kv_dropped_tokens_total[5m]))
            / sum by (instance, path) (
              rate(ascend_kv_dropped_tokens_total[5m]) + rate(ascend_kv_saved_tokens_total[5m])
            ) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops over 10% of its saves to the {{ $labels.path }} tier, which is full or slow"
