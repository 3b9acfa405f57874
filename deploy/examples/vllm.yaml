# vLLM on top of a kvmesh release named `kvmesh`. It passes the baseline Pod Security profile.
# Its namespace must be in the chart's `engines.namespaces`, which creates the claim below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      enableServiceLinks: false
      securityContext:
        # The chart's `engines.group`. Whoever is in it can map the node's memory.
        supplementalGroups: [10001]
      containers:
        - name: vllm
          # vLLM's image, with the client added by `pip install "kvmesh[gpu]"`.
          image: vllm-with-kvmesh:latest
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector": "KVMeshConnector", "kv_connector_module_path": "kvmesh.vllm", "kv_role": "kv_both"}
          env:
            - {name: KVMESH_SOCKET, value: /run/kvmesh/node.sock}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            # The directory and not the socket, which a restarted node replaces.
            - {name: kvmesh, mountPath: /run/kvmesh, readOnly: true}
      volumes:
        - name: kvmesh
          persistentVolumeClaim: {claimName: kvmesh-socket, readOnly: true}
