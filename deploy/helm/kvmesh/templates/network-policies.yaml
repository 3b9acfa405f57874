{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $pods := dict }}
{{- range list "node" "controller" "gateway" }}
{{- $labels := include "kvmesh.selector" (list $ .) | fromYaml }}
{{- $_ := set $pods . (list (dict "podSelector" (dict "matchLabels" $labels))) }}
{{- end }}
{{- $callers := concat $pods.node $pods.controller $pods.gateway $policy.adminFrom }}
{{- $reporters := $callers }}
{{- if .Values.node.hostNetwork }}
{{- /* No selector matches a pod on the host's network, so there only mutual TLS guards the controllers. */}}
{{- $reporters = concat $callers (list (dict "ipBlock" (dict "cidr" "0.0.0.0/0")) (dict "ipBlock" (dict "cidr" "::/0"))) }}
{{- end }}
{{- /* Who may reach each port, by component. */}}
{{- $ports := dict "controller" (dict "grpc" $reporters "metrics" $policy.metricsFrom) }}
{{- $_ := set $ports "node" (dict "grpc" $callers "metrics" $policy.metricsFrom) }}
{{- if .Values.gateway.enabled }}
{{- $_ := set $ports "gateway" (dict "http" $policy.gatewayFrom "metrics" $policy.metricsFrom) }}
{{- end }}
{{- if not .Values.etcd.external.endpoints }}
{{- $_ := set $ports "etcd" (dict "client" $pods.controller) }}
{{- end }}
{{- range $component, $peersByPort := $ports }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvmesh.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvmesh.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $peers := $peersByPort }}
    {{- if $peers }}
    - ports: [{port: {{ $port }}}]
      from: {{ toJson $peers }}
    {{- end }}
    {{- end }}
    {{- if eq $component "node" }}
    # Every port, since UCX chooses some of its own.
    - from: {{ toJson $pods.node }}
    {{- end }}
{{- end }}
{{- end }}
