# For --accept-agents. This role only lets a caller reach us. To speak for a member it also needs
# `update` on that Karmada Cluster's status, or `relay` on that name of members.fleet-metrics.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-agents
rules:
  - {apiGroups: [metrics.k8s.io], resources: [agents/proxy], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleet-metrics-agents
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "fleet-metrics-agents"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:karmada:agents"}
---
# Replicas sign one Lease, so that agents hear of a new one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-replicas
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [fleet-metrics-replicas], verbs: [list, watch, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleet-metrics-replicas
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "fleet-metrics-replicas"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
