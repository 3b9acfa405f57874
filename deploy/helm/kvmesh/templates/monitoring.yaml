{{- $job := printf "%s/%s" .Release.Namespace (include "kvmesh.name" .) }}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "kvmesh.metadata" (list . "metrics") | nindent 2 }}
    {{- range $key, $value := .Values.podMonitor.labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "kvmesh.selector" (list . "") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      # The job is the release. An instance is a node's machine, and otherwise a pod.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
        - action: replace
          targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_container_name, __meta_kubernetes_pod_node_name]
          regex: node;(.+)
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvmesh.metadata" (list . "alerts") | nindent 2 }}
    {{- range $key, $value := .Values.alerts.labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  {{- $rules := .Files.Get "alerts.yaml" }}
  {{- if .Values.podMonitor.enabled }}
  {{- $rules = replace `job=~".*kvmesh.*"` (printf "job=%q" $job) $rules }}
  {{- end }}
  {{- $rules | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvmesh.metadata" (list . "dashboards") | nindent 2 }}
    {{- range $key, $value := .Values.dashboards.labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
data: {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
