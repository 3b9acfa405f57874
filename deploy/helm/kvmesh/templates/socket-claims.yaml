{{- $name := include "kvmesh.name" . }}
{{- range .Values.engines.namespaces }}
{{- $volume := printf "%s.%s.%s" $name $.Release.Namespace . }}
---
# With no node affinity, this is the directory of whichever machine the pod lands on.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $volume }}
  labels: {{- include "kvmesh.labels" (list $ "socket") | nindent 4 }}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  persistentVolumeReclaimPolicy: Retain
  claimRef: {namespace: {{ quote . }}, name: {{ $name }}-socket}
  hostPath: {path: {{ $.Values.node.socketDirectory }}, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-socket
  namespace: {{ quote . }}
  labels: {{- include "kvmesh.labels" (list $ "socket") | nindent 4 }}
spec:
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  volumeName: {{ $volume }}
  resources:
    requests: {storage: 1Mi}
{{- end }}
