# A Prometheus rule file. With the chart's PodMonitor, the job matcher is narrowed to the release.
groups:
  - name: kvmesh
    rules:
      - alert: KVMeshServerDown
        expr: >-
          up{job=~".*kvmesh.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} does not answer. Engines beside a node that is down run uncached.
      - alert: KVMeshNoEngines
        expr: >-
          sum by (job) (kvmesh_engines{job=~".*kvmesh.*"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            No engine is attached to any node. Check the engines' socket mount, KVMESH_SOCKET and supplementalGroups.
      - alert: KVMeshNodeHasNoEngines
        expr: >-
          sum by (job, instance) (kvmesh_engines{job=~".*kvmesh.*"}) == 0
          and on (job) sum by (job) (kvmesh_engines{job=~".*kvmesh.*"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: >-
            No engine is attached to {{ $labels.instance }}. If one runs there, it cannot open the node's socket.
      - alert: KVMeshEnginesCannotShare
        expr: >-
          sum by (job) (rate(kvmesh_misses_total{job=~".*kvmesh.*", reason="other_namespace"}[10m]))
          > 0.1 * sum by (job) (rate(kvmesh_lookup_seconds_count{job=~".*kvmesh.*"}[10m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            Engines with one model name differ in another field, and miss each other's chunks. `kvmesh doctor` names it.
      - alert: KVMeshStoresDropped
        expr: >-
          rate(kvmesh_dropped_stores_total{job=~".*kvmesh.*"}[10m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} finds no room for stores. Give it more host memory, or look for a stuck engine.
      - alert: KVMeshRetrievesFailing
        expr: >-
          rate(kvmesh_failed_retrieves_total{job=~".*kvmesh.*"}[10m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Engines beside {{ $labels.instance }} recompute chunks that lookups had promised.
      - alert: KVMeshLookupsSlow
        expr: >-
          histogram_quantile(0.99, rate(kvmesh_lookup_seconds_bucket{job=~".*kvmesh.*"}[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Lookups on {{ $labels.instance }} take over 100 ms. Check its CPU, its peers and the controllers.
      - alert: KVMeshTierFailing
        expr: >-
          kvmesh_tier_failing{job=~".*kvmesh.*"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ $labels.tier }} tier of {{ $labels.instance }} has a fault, which `kvmesh status` describes.
      - alert: KVMeshDiskDamaged
        expr: >-
          increase(kvmesh_disk_errors_total{job=~".*kvmesh.*", kind="damaged"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} dropped damaged chunks from its disk. None was served. Check the drive.
      - alert: KVMeshTransfersCorrupt
        expr: >-
          increase(kvmesh_transfer_corrupt_chunks_total{job=~".*kvmesh.*"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Chunks sent to {{ $labels.instance }} failed their checksums. None was served. Check the network.
      - alert: KVMeshPeersFailing
        expr: >-
          rate(kvmesh_peer_failures_total{job=~".*kvmesh.*"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} keeps failing to reach some of its peers.
      - alert: KVMeshControllerAway
        expr: >-
          kvmesh_controller_connected{job=~".*kvmesh.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} reaches no controller, so it finds only its own chunks.
      - alert: KVMeshEtcdAway
        expr: >-
          kvmesh_controller_store_reachable{job=~".*kvmesh.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot reach etcd, so its placement is going stale.
      - alert: KVMeshControllerLagging
        expr: >-
          kvmesh_controller_lag_seconds{job=~".*kvmesh.*"} > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} is over 5 s behind etcd. Give it more CPU.
      - alert: KVMeshGatewayErrors
        expr: >-
          sum by (job) (rate(kvmesh_gateway_requests_total{job=~".*kvmesh.*", status="5xx"}[5m]))
          > 0.05 * sum by (job) (rate(kvmesh_gateway_requests_total{job=~".*kvmesh.*"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            Over 5% of the requests through the gateway fail.
