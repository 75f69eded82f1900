# For the management cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-cluster-api
rules:
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get, list, watch]}
  # Only NAME-kubeconfig Secrets are read, but RBAC cannot match a suffix.
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleet-metrics-cluster-api
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "fleet-metrics-cluster-api"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
