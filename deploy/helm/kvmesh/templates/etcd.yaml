{{- if not .Values.etcd.external.endpoints }}
{{- $host := include "kvmesh.etcdHost" . }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvmesh.metadata" (list . "etcd") | nindent 2 }}
spec:
  replicas: 1
  # Two at once would be two clusters.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kvmesh.selector" (list . "etcd") | nindent 6 }}
  template:
    {{- include "kvmesh.pod" (list . "etcd") | nindent 4 }}
      containers:
        - name: etcd
          image: {{ .Values.etcd.image | quote }}
          {{- include "kvmesh.confined" . | nindent 10 }}
          command: [etcd]
          args:
            - --name=kvmesh
            - --data-dir=/mnt/etcd/data
            - --listen-client-urls=https://{{ .Values.listenAddress }}:2379
            - --advertise-client-urls=https://{{ $host }}:2379
            - --listen-peer-urls=https://{{ .Values.listenAddress }}:2380
            - --initial-advertise-peer-urls=https://{{ $host }}:2380
            - --initial-cluster=kvmesh=https://{{ $host }}:2380
            - --listen-metrics-urls=http://{{ .Values.listenAddress }}:2381
            - --enable-grpc-gateway=false
            {{- range list "" "peer-" }}
            - --{{ . }}client-cert-auth
            - --{{ . }}trusted-ca-file=/run/tls/ca.crt
            - --{{ . }}cert-file=/run/tls/tls.crt
            - --{{ . }}key-file=/run/tls/tls.key
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- range .Values.etcd.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: client, containerPort: 2379}
            - {name: health, containerPort: 2381}
          readinessProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.etcd.resources }}
          volumeMounts:
            - {name: tls, mountPath: /run/tls, readOnly: true}
            - {name: data, mountPath: /mnt/etcd}
      volumes:
        {{- include "kvmesh.secretVolume" (list "tls" (print (include "kvmesh.secretPrefix" .) "-etcd-server")) | nindent 8 }}
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvmesh.metadata" (list . "etcd") | nindent 2 }}
spec:
  selector: {{- include "kvmesh.selector" (list . "etcd") | nindent 4 }}
  ports: [{name: client, port: 2379, targetPort: client}]
{{- end }}
