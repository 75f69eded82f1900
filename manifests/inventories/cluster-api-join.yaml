# For the control plane, with --cluster-api-join.
apiVersion: v1
kind: Namespace
metadata:
  name: karmada-cluster
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-join
rules:
  - {apiGroups: [cluster.karmada.io], resources: [clusters], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [cluster.karmada.io], resources: [clusters/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [namespaces], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleet-metrics-join
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "fleet-metrics-join"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleet-metrics-join
  namespace: karmada-cluster
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fleet-metrics-join
  namespace: karmada-cluster
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "fleet-metrics-join"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleet-metrics-join
  namespace: kube-system
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [fleet-metrics-cluster-api-join], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fleet-metrics-join
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "fleet-metrics-join"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
