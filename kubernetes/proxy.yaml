apiVersion: apps/v1
kind: Deployment
metadata:
  name: proxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: ascend-kv
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 320  # preStop, then --drain-seconds, then 10 s to exit.
      containers:
        - name: proxy
          image: vllm-ascend-kv
          args:
            - ascend-kv
            - proxy
            - --prefill=dns+http://prefill:8000
            - --decode=dns+http://decode:8000
            - --host=0.0.0.0
            - --port=8000
            - --callback-port=8001
            - --admin-port=8002  # On loopback, for `kubectl port-forward`.
            - --drain-seconds=300
          env:
            - name: ASCEND_KV_SECRET
              valueFrom: {secretKeyRef: {name: ascend-kv, key: secret}}
            - name: ASCEND_KV_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: ascend-kv, key: admin-token}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: callback, containerPort: 8001}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:  # Not /health, which fails when the engines do.
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          lifecycle:
            preStop:  # SIGTERM closes the port at once, so the Service must have stopped sending by then.
              exec: {command: [sleep, "10"]}
---
apiVersion: v1
kind: Service
metadata:
  name: proxy
spec:
  selector:
    app.kubernetes.io/name: ascend-kv
    app.kubernetes.io/component: proxy
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ascend-kv
      app.kubernetes.io/component: proxy
