{{- /* The objects come from manifests/, with the values applied. Helm makes no namespaces. */}}
{{- $namespace := .Release.Namespace }}
{{- $paths := list "access" "workload" "api-services" }}
{{- range .Values.inventory }}{{ $paths = append $paths (print "inventories/" .) }}{{ end }}
{{- if has "--cluster-api-join" .Values.args }}{{ $paths = append $paths "inventories/cluster-api-join" }}{{ end }}
{{- if .Values.externalMetrics }}{{ $paths = append $paths "optional/external-metrics" }}{{ end }}
{{- if .Values.metricsV1 }}{{ $paths = append $paths "optional/metrics-v1" }}{{ end }}

{{- $args := list (print "--inventory=" (join "," .Values.inventory)) }}
{{- if has "config-map" .Values.inventory }}
  {{- $args = append $args (print "--inventory-config-map=" (required "inventoryConfigMap is needed" .Values.inventoryConfigMap)) }}
{{- end }}
{{- if has "argocd" .Values.inventory }}{{ $args = append $args (print "--argocd-namespace=" .Values.argocdNamespace) }}{{ end }}
{{- $homes := dict "fleet-metrics" $namespace "argocd" .Values.argocdNamespace "config-map-namespace" (first (splitList "/" .Values.inventoryConfigMap)) }}

{{- $tls := dict }}
{{- if .Values.generateCertificate }}
  {{- $tls = (lookup "v1" "Secret" $namespace "fleet-metrics-tls").data }}
  {{- if not $tls }}
    {{- $ca := genCA "fleet-metrics-ca" 3650 }}
    {{- $serving := genSignedCert "fleet-metrics" nil (list (printf "fleet-metrics.%s.svc" $namespace)) 3650 $ca }}
    {{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $serving.Cert) "tls.key" (b64enc $serving.Key) }}
  {{- end }}
---
{{ toYaml (dict "apiVersion" "v1" "kind" "Secret" "type" "kubernetes.io/tls" "data" $tls "metadata" (dict "name" "fleet-metrics-tls" "namespace" $namespace)) }}
{{- end }}
{{- if .Values.files }}
---
{{ toYaml (dict "apiVersion" "v1" "kind" "Secret" "stringData" .Values.files "metadata" (dict "name" "fleet-metrics-files" "namespace" $namespace)) }}
{{- end }}

{{- range $path := $paths }}
{{- $text := required (print "there is no manifest " $path) ($.Files.Get (printf "manifests/%s.yaml" $path)) }}
{{- range splitList "\n---\n" $text }}
  {{- $object := fromYaml . }}
  {{- if hasKey $homes ($object.metadata.namespace | default "") }}
    {{- $_ := set $object.metadata "namespace" (get $homes $object.metadata.namespace) }}
  {{- end }}
  {{- range $object.subjects }}{{ $_ := set . "namespace" $namespace }}{{ end }}
  {{- if eq $object.kind "Deployment" }}
    {{- $pod := $object.spec.template.spec }}
    {{- $container := first $pod.containers }}
    {{- $_ := set $object.spec "replicas" (int $.Values.replicas) }}
    {{- $_ = set $container "image" $.Values.image }}
    {{- $_ = set $container "args" (concat (without $container.args "--inventory=karmada") $args $.Values.args) }}
    {{- $_ = set $container "resources" ($.Values.resources | default $container.resources) }}
    {{- $_ = set (first $pod.volumes).secret "optional" (empty $tls) }}
  {{- else if eq $object.kind "APIService" }}
    {{- $_ := set $object.spec.service "namespace" $namespace }}
    {{- if $tls }}{{ $_ = set (unset $object.spec "insecureSkipTLSVerify") "caBundle" (get $tls "ca.crt") }}{{ end }}
  {{- end }}
  {{- if ne $object.kind "Namespace" }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
{{- end }}
