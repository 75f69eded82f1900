# With --inventory-namespace, a RoleBinding in that namespace is enough.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-rancher
rules:
  - {apiGroups: [provisioning.cattle.io], resources: [clusters], verbs: [list, watch]}
  # Only NAME-kubeconfig Secrets are read, but RBAC cannot match a suffix.
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleet-metrics-rancher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "fleet-metrics-rancher"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
