# Mooncake's ports have no authentication: whoever reaches them can read and write KV. Each pod accepts only what is
# listed here.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engines
spec:
  podSelector: &engines
    matchLabels: {app.kubernetes.io/name: ascend-kv}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - from:  # Every port, since the transports choose their own.
        - podSelector: *engines
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: ascend-kv, app.kubernetes.io/component: proxy}
      ports:
        - port: 8000
        - {port: 28000, endPort: 28099}  # The control ports, at which the proxy notices a frozen scheduler.
    - from:
        - namespaceSelector:
            matchLabels: {ascend-kv/monitoring: "true"}
      ports:
        - port: 8000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: proxy
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: ascend-kv, app.kubernetes.io/component: proxy}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {ascend-kv/client: "true"}
        - namespaceSelector:
            matchLabels: {ascend-kv/monitoring: "true"}
      ports:
        - port: 8000
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: ascend-kv}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
      ports:
        - port: 8001  # The callback.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pool
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: ascend-kv, app.kubernetes.io/component: pool}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: ascend-kv}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
      ports:
        - port: 50051
        - port: 9003  # For `ascend-kv pool usage`.
