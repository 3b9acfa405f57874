{{- $name := include "kvmesh.name" . }}
{{- $secrets := include "kvmesh.secretPrefix" . }}
{{- $etcd := print (include "kvmesh.etcdHost" .) ":2379" }}
{{- $etcdSecret := print $secrets "-etcd-client" }}
{{- with .Values.etcd.external.endpoints }}
{{- $etcd = join "," . }}
{{- $etcdSecret = required "an external etcd needs mutual TLS; set etcd.external.secret" $.Values.etcd.external.secret }}
{{- end }}
# A StatefulSet only for its pods' lasting names. Replicas are equal and keep nothing.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvmesh.metadata" (list . "controller") | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  serviceName: {{ $name }}-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "kvmesh.selector" (list . "controller") | nindent 6 }}
  template:
    {{- include "kvmesh.pod" (list . "controller") | nindent 4 }}
      containers:
        - {{ include "kvmesh.server" (list . "controller") | indent 10 | trim }}
            # For admin commands under `kubectl exec`.
            - {name: KVMESH_CONTROLLER, value: {{ include "kvmesh.controllers" . | quote }}}
          args:
            - controller
            - --listen={{ .Values.listenAddress }}:7700
            - --metrics={{ .Values.listenAddress }}:7702
            - {{ print "--etcd=" $etcd | quote }}
            - {{ print "--etcd-prefix=" .Values.etcd.prefix | quote }}
            - --etcd-tls=/run/etcd-tls
          ports:
            - {name: grpc, containerPort: 7700}
            - {name: metrics, containerPort: 7702}
          resources: {{ toJson .Values.controller.resources }}
          volumeMounts:
            - {name: tls, mountPath: /run/tls, readOnly: true}
            - {name: etcd-tls, mountPath: /run/etcd-tls, readOnly: true}
      volumes:
        {{- include "kvmesh.secretVolume" (list "tls" (print $secrets "-controller")) | nindent 8 }}
        {{- include "kvmesh.secretVolume" (list "etcd-tls" $etcdSecret) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvmesh.metadata" (list . "controller") | nindent 2 }}
spec:
  selector: {{- include "kvmesh.selector" (list . "controller") | nindent 4 }}
  ports: [{name: grpc, port: 7700, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {{- include "kvmesh.metadata" (list . "replicas") | nindent 2 }}
spec:
  clusterIP: None
  # A name that does not resolve yet would be cached as missing.
  publishNotReadyAddresses: true
  selector: {{- include "kvmesh.selector" (list . "controller") | nindent 4 }}
  ports: [{name: grpc, port: 7700, targetPort: grpc}]
