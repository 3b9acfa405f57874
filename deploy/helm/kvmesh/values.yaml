image:
  # Build deploy/Dockerfile, push it, and name it here.
  repository: kvmesh
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

logFormat: json
# What controllers, gateways and etcd bind. Give "[::]" in an IPv6 cluster. Nodes bind only their pod's address.
listenAddress: 0.0.0.0

node:
  hostMemory: 8Gi
  # For the process and its indexes. The pod's memory request and limit are hostMemory plus this.
  memoryOverhead: 2Gi
  # On each GPU; see values-gpu.yaml.
  gpuMemory: ""
  # Host memory for each salt.
  tenantQuota: ""
  policy: density
  disk:
    # Directories on each machine, one for each drive. The tier lies in a subdirectory named for the release.
    paths: []
    # Over all of them.
    size: ""
  socketDirectory: /run/kvmesh
  # The kubelet creates host directories for root alone. With this, an init container that runs as root with only
  # CAP_CHOWN hands them to the node's user. Turn it off if your machines come with them prepared.
  prepareHost: true
  # auto, ucx or tcp. `auto` is UCX if there is a fabric, and else TCP under mutual TLS.
  transport: auto
  # A network interface for UCX, which has no authentication; see values-rdma.yaml.
  fabric: ""
  hostNetwork: false
  ports: {grpc: 7700, data: 7701, metrics: 7702}
  runtimeClassName: ""
  # A restarted node has empty host memory, so few should restart at once.
  maxUnavailable: 1
  # Memory is derived from the sizes above.
  resources:
    requests: {cpu: "1"}
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

engines:
  # Each of these existing namespaces gets a claim, <release>-socket, for the socket directory.
  # Unlike a hostPath volume, a claim is allowed by the baseline Pod Security profile.
  namespaces: []
  # The group that may open the node's sockets. Engine pods list it in supplementalGroups.
  group: 10001

controller:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

etcd:
  # With no endpoints, the chart runs one member without a lasting volume: nodes refill it when it restarts.
  external:
    # HOST:PORT of each member. kvmesh compacts this etcd, so share it with nothing else.
    endpoints: []
    # A Secret with ca.crt, tls.crt and tls.key for etcd's client port.
    secret: ""
  prefix: /kvmesh
  image: quay.io/coreos/etcd:v3.5.21
  resources:
    requests: {cpu: 200m, memory: 512Mi}
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

gateway:
  enabled: false
  replicas: 2
  serviceType: ClusterIP
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # Its other flags, as variables: KVMESH_SALT_HEADER, for one.
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

tls:
  # Use the Secrets <prefix>-node, -controller and -gateway (and -etcd-server and -etcd-client, for the bundled etcd),
  # and issue nothing. Tools that render with `helm template` need this, or each sync would make a new CA.
  existingSecretPrefix: ""
  days: 1825
  # Change this to issue new certificates under the same CA. No pod restarts.
  generation: 1

networkPolicy:
  enabled: true
  # Lists of NetworkPolicy peers. An empty list admits nobody.
  metricsFrom: [{namespaceSelector: {}}]
  gatewayFrom: [{podSelector: {}}]
  # Who besides kvmesh's own pods may reach the gRPC ports. They still need a certificate.
  adminFrom: []

# The PodMonitor and the alerts need the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}
