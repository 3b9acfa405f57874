{{- if not .Values.tls.existingSecretPrefix }}
{{- $name := include "kvmesh.name" . }}
{{- $generation := toString .Values.tls.generation }}
{{- /* The DNS name in each Secret, by CA. etcd admits every certificate from its CA, so it has one of its own. */}}
{{- $roles := dict "node" "node.kvmesh" "controller" "controller.kvmesh" "gateway" "gateway.kvmesh" "admin" "admin.kvmesh" }}
{{- $authorities := dict "ca" $roles }}
{{- if not .Values.etcd.external.endpoints }}
{{- $_ := set $authorities "etcd-ca" (dict "etcd-server" (include "kvmesh.etcdHost" .) "etcd-client" "etcd-client.kvmesh") }}
{{- end }}
{{- range $authority, $names := $authorities }}
{{- $ca := "" }}
{{- with (lookup "v1" "Secret" $.Release.Namespace (print $name "-" $authority)).data }}
{{- $ca = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
{{- else }}
{{- $ca = genCA (print "kvmesh CA " (randAlphaNum 8)) 7300 }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "kvmesh.metadata" (list $ $authority) | nindent 2 }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
{{- range $role, $dnsName := $names }}
{{- $old := lookup "v1" "Secret" $.Release.Namespace (print $name "-" $role) }}
{{- $sameCa := eq (dig "data" "ca.crt" "" $old) (b64enc $ca.Cert) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "kvmesh.metadata" (list $ $role) | nindent 2 }}
  annotations: {kvmesh/generation: {{ quote $generation }}}
type: kubernetes.io/tls
data:
  ca.crt: {{ b64enc $ca.Cert }}
  {{- if and $sameCa (eq (dig "metadata" "annotations" "kvmesh/generation" "" $old) $generation) }}
  tls.crt: {{ get $old.data "tls.crt" }}
  tls.key: {{ get $old.data "tls.key" }}
  {{- else }}
  {{- $certificate := genSignedCert (print "kvmesh " $role) nil (list $dnsName) (int $.Values.tls.days) $ca }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
