{{- /* The same objects as `fleet-metrics agent --dry-run` prints, in the release's namespace. */}}
{{- if eq .Values.part "agent" }}
{{- $agent := .Values.agent }}
{{- $rules := (include "fleet-metrics.read" (list $ "member/cluster-role") | fromJsonArray | first).rules }}
{{- $scraping := include "fleet-metrics.read" (list $ "member/scraping") | fromJsonArray }}
{{- $mayGet := dict "apiGroups" (list "") "verbs" (list "get") }}
{{- $args := list }}
{{- with $agent.clusterName }}{{ $args = append $args (print "--cluster-name=" .) }}{{ end }}
{{- if $agent.allowNodeProxy }}
  {{- $rules = concat $rules (first $scraping).rules }}
  {{- $args = append $args "--allow-node-proxy" }}
{{- end }}
{{- if $agent.allowPodProxy }}
  {{- $rules = concat $rules (last $scraping).rules }}
  {{- $args = append $args "--allow-pod-proxy" }}
{{- end }}
{{- range $agent.allowServiceProxy }}
  {{- $rules = append $rules (merge (dict "resources" (list "services/proxy") "resourceNames" (list (base .))) $mayGet) }}
  {{- $args = append $args (print "--allow-service-proxy=" .) }}
{{- end }}
{{- if hasKey .Values.files "kubeconfig" }}
  {{- $args = append $args "--karmada-kubeconfig=files/kubeconfig" }}
{{- else }}
  {{- $rules = append $rules (merge (dict "resources" (list "secrets") "resourceNames" (list (base $agent.karmadaSecret))) $mayGet) }}
  {{- $args = append $args (print "--karmada-secret=" $agent.karmadaSecret) }}
{{- end }}
{{- if .Values.files }}
---
{{ toYaml (dict "apiVersion" "v1" "kind" "Secret" "stringData" .Values.files "metadata" (dict "name" "fleet-metrics-agent" "namespace" .Release.Namespace)) }}
{{- end }}

{{- range $object := include "fleet-metrics.read" (list $ "agent/agent") | fromJsonArray }}
  {{- range concat (list $object.metadata) ($object.subjects | default list) }}
    {{- if .namespace }}{{ $_ := set . "namespace" $.Release.Namespace }}{{ end }}
  {{- end }}
  {{- if eq $object.kind "ClusterRole" }}
    {{- $_ := set $object "rules" $rules }}
  {{- else if eq $object.kind "Deployment" }}
    {{- include "fleet-metrics.place" (list $.Values $object) }}
    {{- $container := first $object.spec.template.spec.containers }}
    {{- $_ := set $container "args" (concat $container.args $args $.Values.args) }}
  {{- end }}
  {{- if ne $object.kind "Namespace" }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
{{- end }}
