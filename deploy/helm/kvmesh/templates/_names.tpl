{{/* Short enough for a StatefulSet's pods to have valid labels. */}}
{{- define "kvmesh.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-kvmesh") (contains "kvmesh" .Release.Name) -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s-kvmesh" (trunc 24 $name) (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name | replace "." "-" -}}
{{- end }}

{{/* Takes the root and a component, as do the two below. With no component it matches the whole release. */}}
{{- define "kvmesh.selector" -}}
app.kubernetes.io/name: kvmesh
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "kvmesh.labels" -}}
{{ include "kvmesh.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "kvmesh.metadata" -}}
name: {{ include "kvmesh.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "kvmesh.labels" . | nindent 2 }}
{{- end }}

{{- define "kvmesh.secretPrefix" -}}
{{ .Values.tls.existingSecretPrefix | default (include "kvmesh.name" .) }}
{{- end }}

{{- define "kvmesh.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "kvmesh.etcdHost" -}}
{{ include "kvmesh.name" . }}-etcd.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Each replica by name, so that a node can leave one that has lost etcd. */}}
{{- define "kvmesh.controllers" -}}
{{- $name := include "kvmesh.name" . -}}
{{- range $at := until (int .Values.controller.replicas) -}}
{{ if $at }},{{ end }}{{ $name }}-controller-{{ $at }}.{{ $name }}-replicas.{{ $.Release.Namespace }}.svc:7700
{{- end -}}
{{- end }}

{{- define "kvmesh.mebibytes" -}}
{{- $scale := get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind "[MGT]i$" .) -}}
{{ mulf (regexFind "^[0-9.]+" .) $scale | ceil | int64 }}
{{- end }}
