{{- $node := .Values.node }}
{{- $name := include "kvmesh.name" . }}
{{- if ne (empty $node.disk.paths) (empty $node.disk.size) }}
{{- fail "node.disk.paths and node.disk.size go together; give both or neither" }}
{{- end }}
{{- if and (eq $node.transport "ucx") (not $node.fabric) }}
{{- fail "UCX has no authentication, so node.transport=ucx needs node.fabric: the name of a trusted interface" }}
{{- end }}
{{- if or (dig "requests" "memory" "" $node.resources) (dig "limits" "memory" "" $node.resources) }}
{{- fail "a node's memory is node.hostMemory plus node.memoryOverhead; set those, and not node.resources" }}
{{- end }}
{{- $mebibytes := add (include "kvmesh.mebibytes" $node.hostMemory) (include "kvmesh.mebibytes" $node.memoryOverhead) }}
{{- $memory := dict "memory" (printf "%dMi" $mebibytes) }}
{{- $host := ternary "[$(POD_IP)]" "$(POD_IP)" (hasPrefix "[" .Values.listenAddress) }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "kvmesh.metadata" (list . "node") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvmesh.selector" (list . "node") | nindent 6 }}
  updateStrategy:
    # No surge: a second node on a machine would be refused the socket and the disk.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ $node.maxUnavailable }}}
  template:
    {{- include "kvmesh.pod" (list . "node") | nindent 4 }}
      terminationGracePeriodSeconds: 60
      {{- if $node.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if $node.prepareHost }}
      initContainers:
        - name: prepare-host
          image: {{ include "kvmesh.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - chown
            - "10001:10001"
            - /run/kvmesh
            {{- range $at, $_ := $node.disk.paths }}
            - /mnt/disk-{{ $at }}
            {{- end }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          volumeMounts:
            - {name: socket, mountPath: /run/kvmesh}
            {{- range $at, $_ := $node.disk.paths }}
            - {name: disk-{{ $at }}, mountPath: /mnt/disk-{{ $at }}}
            {{- end }}
      {{- end }}
      containers:
        - {{ include "kvmesh.server" (list . "node") | indent 10 | trim }}
            - name: KVMESH_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: KVMESH_SOCKET, value: /run/kvmesh/node.sock}
            {{- if $node.gpuMemory }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- end }}
          args:
            - node
            - --socket-group={{ int .Values.engines.group }}
            - --host-memory={{ $node.hostMemory }}
            - --policy={{ $node.policy }}
            - --listen={{ $host }}:{{ $node.ports.grpc }}
            - --data-port={{ $node.ports.data }}
            - --metrics={{ $host }}:{{ $node.ports.metrics }}
            - --controller={{ include "kvmesh.controllers" . }}
            - --transport={{ $node.transport }}
            {{- $optional := dict "fabric" $node.fabric "gpu-memory" $node.gpuMemory "disk-size" $node.disk.size }}
            {{- range $flag, $value := set $optional "tenant-quota" $node.tenantQuota }}
            {{- if $value }}
            - {{ printf "--%s=%s" $flag $value | quote }}
            {{- end }}
            {{- end }}
            {{- range $at, $_ := $node.disk.paths }}
            - --disk=/mnt/disk-{{ $at }}
            {{- end }}
          ports:
            {{- range $port, $number := $node.ports }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
          resources: {{ merge (deepCopy $node.resources) (dict "requests" $memory "limits" $memory) | toJson }}
          volumeMounts:
            - {name: socket, mountPath: /run/kvmesh}
            - {name: tls, mountPath: /run/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- range $at, $_ := $node.disk.paths }}
            - {name: disk-{{ $at }}, mountPath: /mnt/disk-{{ $at }}}
            {{- end }}
      volumes:
        - name: socket
          hostPath: {path: {{ $node.socketDirectory }}, type: DirectoryOrCreate}
        {{- include "kvmesh.secretVolume" (list "tls" (print (include "kvmesh.secretPrefix" .) "-node")) | nindent 8 }}
        - {name: tmp, emptyDir: {}}
        {{- range $at, $path := $node.disk.paths }}
        - name: disk-{{ $at }}
          hostPath: {path: {{ printf "%s/%s" $path $name | clean | quote }}, type: DirectoryOrCreate}
        {{- end }}
