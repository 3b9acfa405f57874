{{/* The start of a pod template, up to its containers. Takes the root and a component. */}}
{{- define "kvmesh.pod" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
metadata:
  labels: {{- include "kvmesh.selector" . | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  # They would set KVMESH_* variables, which are also our flags.
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    {{- if eq (last .) "node" }}
    supplementalGroups: [{{ int $root.Values.engines.group }}]
    {{- end }}
    seccompProfile: {type: RuntimeDefault}
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- with get $values $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- if $values.replicas }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "kvmesh.selector" . | nindent 10 }}
  {{- end }}
{{- end }}

{{- define "kvmesh.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* What the containers of all three servers share, ending in an open list of variables. */}}
{{- define "kvmesh.server" -}}
{{- $root := first . -}}
name: {{ last . }}
image: {{ include "kvmesh.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
{{ include "kvmesh.confined" . }}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  failureThreshold: 300
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
env:
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  - {name: KVMESH_TLS, value: /run/tls}
  - {name: KVMESH_LOG_FORMAT, value: {{ $root.Values.logFormat }}}
  {{- range (get $root.Values (last .)).env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Takes a volume's name and a Secret's. */}}
{{- define "kvmesh.secretVolume" -}}
- name: {{ first . }}
  secret: {secretName: {{ last . | quote }}, defaultMode: 288}  # 0440
{{- end }}
