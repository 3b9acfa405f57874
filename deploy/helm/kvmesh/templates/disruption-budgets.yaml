{{- range $component := compact (list "controller" (ternary "gateway" "" .Values.gateway.enabled)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvmesh.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvmesh.selector" (list $ $component) | nindent 6 }}
{{- end }}
