{{- /* The objects come from manifests/, with the values applied. Helm makes no namespaces. */}}
{{- $namespace := .Release.Namespace }}
{{- $part := .Values.part }}
{{- $hasPods := has $part (list "all" "host") }}
{{- $paths := list }}
{{- if $hasPods }}{{ $paths = append $paths "workload" }}{{ end }}
{{- if has $part (list "all" "control-plane") }}
  {{- $paths = concat $paths (list "access" "checkpoint") }}
  {{- range .Values.inventory }}{{ $paths = append $paths (print "inventories/" .) }}{{ end }}
  {{- if and (has "cluster-profile" .Values.inventory) (not (contains "--clusterprofile-provider-file" (join " " .Values.args))) }}
    {{- $paths = append $paths "inventories/cluster-profile-secrets" }}
  {{- end }}
  {{- if and (has "ocm" .Values.inventory) .Values.ocm.clusterProxy }}{{ $paths = append $paths "inventories/ocm-proxy" }}{{ end }}
  {{- if has "--cluster-api-join" .Values.args }}{{ $paths = append $paths "inventories/cluster-api-join" }}{{ end }}
  {{- if .Values.acceptAgents }}{{ $paths = append $paths "optional/agents" }}{{ end }}
  {{- if not $hasPods }}{{ $paths = append $paths "optional/separate-control-plane" }}{{ end }}
  {{- if or $hasPods .Values.host.caBundle }}
    {{- $paths = append $paths "api-services" }}
    {{- if .Values.externalMetrics }}{{ $paths = append $paths "optional/external-metrics" }}{{ end }}
    {{- if .Values.metricsV1 }}{{ $paths = append $paths "optional/metrics-v1" }}{{ end }}
  {{- end }}
{{- end }}

{{- $files := deepCopy .Values.files }}
{{- $args := list (print "--checkpoint-namespace=" $namespace) }}
{{- if eq $part "host" }}
  {{- $cluster := dict "server" (required "controlPlane.server is needed" .Values.controlPlane.server) "certificate-authority-data" (required "controlPlane.caBundle is needed" .Values.controlPlane.caBundle) }}
  {{- $user := dict "token" (b64dec (required "controlPlane.token is needed" .Values.controlPlane.token)) }}
  {{- $kubeconfig := dict "apiVersion" "v1" "kind" "Config" "current-context" "own" "contexts" (list (dict "name" "own" "context" (dict "cluster" "own" "user" "own"))) }}
  {{- $_ := set (set $kubeconfig "clusters" (list (dict "name" "own" "cluster" $cluster))) "users" (list (dict "name" "own" "user" $user)) }}
  {{- $_ = set $files "kubeconfig" (toJson $kubeconfig) }}
  {{- $args = append $args "--kubeconfig=files/kubeconfig" }}
{{- end }}
{{- $args = append $args (print "--inventory=" (join "," .Values.inventory)) }}
{{- if .Values.acceptAgents }}{{ $args = append $args "--accept-agents" }}{{ end }}
{{- if has "config-map" .Values.inventory }}
  {{- $args = append $args (print "--inventory-config-map=" (required "inventoryConfigMap is needed" .Values.inventoryConfigMap)) }}
{{- end }}
{{- if has "argocd" .Values.inventory }}{{ $args = append $args (print "--argocd-namespace=" .Values.argocdNamespace) }}{{ end }}
{{- with .Values.inventoryNamespace }}{{ $args = append $args (print "--inventory-namespace=" .) }}{{ end }}
{{- if has "secrets" .Values.inventory }}
  {{- $args = append $args (print "--inventory-secret-selector=" (required "inventorySecretSelector is needed" .Values.inventorySecretSelector)) }}
{{- end }}
{{- if has "ocm" .Values.inventory }}
  {{- $args = append $args (print "--ocm-service-account=" .Values.ocm.serviceAccount) }}
  {{- with .Values.ocm.clusterProxy }}{{ $args = append $args (print "--ocm-cluster-proxy=" .) }}{{ end }}
{{- end }}
{{- $namespaced := list "cluster-api" "cluster-profile" "cluster-profile-secrets" "rancher" "secrets" }}
{{- $homes := dict "fleet-metrics" $namespace "argocd" .Values.argocdNamespace "config-map-namespace" (first (splitList "/" .Values.inventoryConfigMap)) }}

{{- $tls := dict }}
{{- $hasCertManager := and $hasPods .Values.certManager.enabled }}
{{- if and $hasPods .Values.tls.secretName }}
  {{- if $hasCertManager }}{{ fail "set either certManager.enabled or tls.secretName" }}{{ end }}
  {{- $tls = dict "ca.crt" (ternary "" .Values.tls.caBundle (eq $part "host")) }}
  {{- if eq $part "all" }}{{ $_ := required "tls.caBundle is needed with tls.secretName" .Values.tls.caBundle }}{{ end }}
{{- else if $hasCertManager }}
  {{- $paths = append $paths "optional/cert-manager" }}
{{- else if and $hasPods .Values.generateCertificate }}
  {{- $tls = (lookup "v1" "Secret" $namespace "fleet-metrics-tls").data }}
  {{- if not $tls }}
    {{- $ca := genCA "fleet-metrics-ca" 3650 }}
    {{- $serving := genSignedCert "fleet-metrics" nil (list (printf "fleet-metrics.%s.svc" $namespace)) 3650 $ca }}
    {{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $serving.Cert) "tls.key" (b64enc $serving.Key) }}
  {{- end }}
---
{{ toYaml (dict "apiVersion" "v1" "kind" "Secret" "type" "kubernetes.io/tls" "data" $tls "metadata" (dict "name" "fleet-metrics-tls" "namespace" $namespace)) }}
{{- end }}
{{- $caBundle := ternary (get $tls "ca.crt") .Values.host.caBundle $hasPods }}
{{- if and $hasPods $files }}
---
{{ toYaml (dict "apiVersion" "v1" "kind" "Secret" "stringData" $files "metadata" (dict "name" "fleet-metrics-files" "namespace" $namespace)) }}
{{- end }}
{{- if and (eq $part "host") .Values.serviceAccountAnnotations }}
---
{{ toYaml (dict "apiVersion" "v1" "kind" "ServiceAccount" "metadata" (dict "name" "fleet-metrics" "namespace" $namespace "annotations" .Values.serviceAccountAnnotations)) }}
{{- end }}
{{- if and $hasPods .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ toJson (dict "name" "fleet-metrics" "namespace" $namespace "labels" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-metrics}
  endpoints:
    - {port: metrics, interval: {{ toJson .Values.serviceMonitor.interval }}}
{{- end }}

{{- range $path := $paths }}
{{- range $object := include "fleet-metrics.read" (list $ $path) | fromJsonArray }}
  {{- if hasKey $homes ($object.metadata.namespace | default "") }}
    {{- $_ := set $object.metadata "namespace" (get $homes $object.metadata.namespace) }}
  {{- end }}
  {{- range $object.subjects }}{{ if .namespace }}{{ $_ := set . "namespace" $namespace }}{{ end }}{{ end }}
  {{- if eq $object.kind "Deployment" }}
    {{- include "fleet-metrics.place" (list $.Values $object) }}
    {{- $pod := $object.spec.template.spec }}
    {{- $container := first $pod.containers }}
    {{- $_ := set $object.spec "replicas" (int $.Values.replicas) }}
    {{- $_ = set $container "args" (concat (without $container.args "--inventory=karmada" "--checkpoint-namespace=fleet-metrics") $args $.Values.args) }}
    {{- $_ = set (first $pod.volumes).secret "optional" (and (empty $tls) (not $hasCertManager)) }}
    {{- with $.Values.tls.secretName }}{{ $_ = set (first $pod.volumes).secret "secretName" . }}{{ end }}
    {{- with $.Values.topologySpreadConstraints }}{{ $_ = set $pod "topologySpreadConstraints" . }}{{ end }}
    {{- if $.Values.hostNetwork }}
      {{- $_ = set (set $pod "hostNetwork" true) "dnsPolicy" "ClusterFirstWithHostNet" }}
      {{- /* A node has room for one pod, so an update must not need a spare node. */}}
      {{- $_ = set $object.spec.strategy "rollingUpdate" (dict "maxUnavailable" 1 "maxSurge" 0) }}
    {{- end }}
    {{- if eq $part "host" }}
      {{- $_ = set $pod "automountServiceAccountToken" false }}
      {{- if not $.Values.serviceAccountAnnotations }}{{ $_ = set $pod "serviceAccountName" "default" }}{{ end }}
    {{- end }}
  {{- else if and (eq $object.kind "ServiceAccount") $hasPods $.Values.serviceAccountAnnotations }}
    {{- $_ := set $object.metadata "annotations" $.Values.serviceAccountAnnotations }}
  {{- else if eq $object.kind "APIService" }}
    {{- $_ := set $object.spec.service "namespace" $namespace }}
    {{- if $caBundle }}{{ $_ = set (unset $object.spec "insecureSkipTLSVerify") "caBundle" $caBundle }}{{ end }}
    {{- if $hasCertManager }}
      {{- $_ = unset $object.spec "insecureSkipTLSVerify" }}
      {{- $_ = set $object.metadata "annotations" (dict "cert-manager.io/inject-ca-from" (print $namespace "/fleet-metrics-tls")) }}
    {{- end }}
  {{- else if $object.spec | default dict | dig "dnsNames" false }}
    {{- $_ := set $object.spec "dnsNames" (list (printf "fleet-metrics.%s.svc" $namespace)) }}
  {{- else if and (eq $object.kind "ClusterRoleBinding") $.Values.inventoryNamespace (has (trimPrefix "inventories/" $path) $namespaced) }}
    {{- $_ := set (set $object "kind" "RoleBinding").metadata "namespace" $.Values.inventoryNamespace }}
  {{- else if and (eq $object.kind "ClusterRole") (eq $path "inventories/ocm") }}
    {{- $_ := set (last $object.rules) "resourceNames" (list $.Values.ocm.serviceAccount) }}
  {{- else if and (eq $object.kind "Service") (not $hasPods) }}
    {{- $_ := set $object.spec "externalName" (printf "fleet-metrics.%s.svc.%s" $namespace $.Values.host.clusterDomain) }}
  {{- end }}
  {{- if ne $object.kind "Namespace" }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
{{- end }}
