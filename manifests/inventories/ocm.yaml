apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-ocm
rules:
  - {apiGroups: [cluster.open-cluster-management.io], resources: [managedclusters], verbs: [list, watch]}
  # The name is that of --ocm-service-account.
  - {apiGroups: [""], resources: [secrets], resourceNames: [fleet-metrics], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleet-metrics-ocm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "fleet-metrics-ocm"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
