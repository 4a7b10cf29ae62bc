# The prefill engines. They save prefixes to the pool, and load them from it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prefill
spec:
  serviceName: prefill
  replicas: 2
  podManagementPolicy: Parallel  # They start together. An update still replaces one at a time.
  minReadySeconds: 40  # For the proxies to find a new engine in DNS before the next one leaves.
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: ascend-kv
      app.kubernetes.io/component: prefill
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 370  # preStop, then --shutdown-timeout, then 30 s to exit.
      containers:
        - name: engine
          image: vllm-ascend-kv
          args:  # Not `command`, which would skip the entry point that sets CANN's variables.
            - vllm
            - serve
            - $(MODEL)
            - --served-model-name=$(SERVED_MODEL_NAME)
            - --host=$(POD_IP)
            - --port=8000
            - --tensor-parallel-size=1
            - --shutdown-timeout=300
            - --enable-prompt-tokens-details
            - --disable-access-log-for-endpoints=/health,/metrics
            - --kv-transfer-config
            - |
              {"kv_connector": "MultiConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {"connectors": [
                {"kv_connector": "AscendKVLayerwiseConnector", "kv_role": "kv_producer",
                 "kv_connector_extra_config": {"ports": "28000-28099"}},
                {"kv_connector": "AscendKVStoreConnector", "kv_role": "kv_both",
                 "kv_connector_extra_config": {"master": "pool:50051", "segment_size": "8GiB", "host_size": "4GiB"}}]}}
          envFrom:
            - configMapRef: {name: engines}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: VLLM_HOST_IP, value: $(POD_IP)}
            - {name: HCCL_IF_IP, value: $(POD_IP)}
            - name: ASCEND_KV_SECRET
              valueFrom: {secretKeyRef: {name: ascend-kv, key: secret}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 64Gi}
            limits: {huawei.com/Ascend910: 1}  # The product of the parallel sizes.
          startupProbe:  # Half an hour to load the weights and capture graphs.
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:  # Serves on until DNS, which caches for 30 s, has told the proxies that it is leaving.
              exec: {command: [sleep, "40"]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: hccn
          hostPath: {path: /etc/hccn.conf, type: File}
        - name: shm
          emptyDir: {medium: Memory}
---
# Headless, so that its name resolves to every ready engine. The proxy follows that name.
apiVersion: v1
kind: Service
metadata:
  name: prefill
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: ascend-kv
    app.kubernetes.io/component: prefill
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: prefill
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ascend-kv
      app.kubernetes.io/component: prefill
