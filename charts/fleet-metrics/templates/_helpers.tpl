{{- /* Takes the root and a path under manifests/, and gives that file's objects as JSON. */}}
{{- define "fleet-metrics.read" }}
  {{- $text := required (print "there is no manifest " (last .)) ((first .).Files.Get (printf "manifests/%s.yaml" (last .))) }}
  {{- $objects := list }}
  {{- range splitList "\n---\n" $text }}{{ $objects = append $objects (fromYaml .) }}{{ end }}
  {{- toJson $objects }}
{{- end }}

{{- /* Takes the values and a Deployment, and sets in it what the server and the agent have in common. */}}
{{- define "fleet-metrics.place" }}
  {{- $values := first . }}
  {{- $template := (last .).spec.template }}
  {{- $container := first $template.spec.containers }}
  {{- $_ := set $container "image" $values.image }}
  {{- $_ = set $container "resources" ($values.resources | default $container.resources) }}
  {{- with $values.podAnnotations }}{{ $_ = set $template.metadata "annotations" . }}{{ end }}
  {{- $_ = merge $template.metadata.labels $values.podLabels }}
  {{- range $key := list "tolerations" "nodeSelector" "affinity" "imagePullSecrets" "priorityClassName" }}
    {{- with get $values $key }}{{ $_ = set $template.spec $key . }}{{ end }}
  {{- end }}
{{- end }}
