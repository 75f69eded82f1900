apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-admiralty
rules:
  - {apiGroups: [multicluster.admiralty.io], resources: [targets, clustertargets], verbs: [list, watch]}
  # Targets' Secrets can be in any namespace. Pods and nodes are for the proxies and the index.
  - {apiGroups: [""], resources: [secrets, pods, nodes], verbs: [list, watch]}
  # The source cluster's own metrics-server is read directly.
  - {apiGroups: [""], resources: [services], resourceNames: [metrics-server], verbs: [get]}
  - {apiGroups: [metrics.k8s.io, custom.metrics.k8s.io, external.metrics.k8s.io], resources: ["*"], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleet-metrics-admiralty
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "fleet-metrics-admiralty"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
