# The pool's master. It takes no NPU: the engines' workers lend the memory, with `segment_size`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pool
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two masters behind one Service would each know a part of the pool.
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: ascend-kv
      app.kubernetes.io/component: pool
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      # The master of Mooncake's NPU build links CANN, so it runs where the driver's libraries are.
      nodeSelector: {accelerator: huawei-Ascend910}
      containers:
        - name: master
          image: vllm-ascend-kv
          args: [ascend-kv, pool, --host=$(POD_IP), --port=50051, --metrics-port=9003, --size=0]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # Or importing PyTorch loads torch-npu, which this pod has no use for.
            - {name: TORCH_DEVICE_BACKEND_AUTOLOAD, value: "0"}
          ports:
            - {name: master, containerPort: 50051}
            - {name: metrics, containerPort: 9003}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            tcpSocket: {port: master}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            tcpSocket: {port: master}
            periodSeconds: 5
          livenessProbe:  # The kernel accepts connections for a frozen master too.
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
          volumeMounts:
            - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
      volumes:
        - name: driver
          hostPath: {path: /usr/local/Ascend/driver, type: Directory}
---
apiVersion: v1
kind: Service
metadata:
  name: pool
spec:
  selector:
    app.kubernetes.io/name: ascend-kv
    app.kubernetes.io/component: pool
  ports:
    - {name: master, port: 50051, targetPort: master}
    - {name: metrics, port: 9003, targetPort: metrics}
