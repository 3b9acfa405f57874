{{- if .Values.gateway.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvmesh.metadata" (list . "gateway") | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels: {{- include "kvmesh.selector" (list . "gateway") | nindent 6 }}
  template:
    {{- include "kvmesh.pod" (list . "gateway") | nindent 4 }}
      terminationGracePeriodSeconds: 60
      containers:
        - {{ include "kvmesh.server" (list . "gateway") | indent 10 | trim }}
          args:
            - gateway
            - --listen={{ .Values.listenAddress }}:8000
            - --metrics={{ .Values.listenAddress }}:7702
            - --controller={{ include "kvmesh.controllers" . }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 7702}
          resources: {{ toJson .Values.gateway.resources }}
          volumeMounts:
            - {name: tls, mountPath: /run/tls, readOnly: true}
      volumes:
        {{- include "kvmesh.secretVolume" (list "tls" (print (include "kvmesh.secretPrefix" .) "-gateway")) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvmesh.metadata" (list . "gateway") | nindent 2 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector: {{- include "kvmesh.selector" (list . "gateway") | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
{{- end }}
