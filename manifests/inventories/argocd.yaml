apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleet-metrics-argocd
  namespace: argocd
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fleet-metrics-argocd
  namespace: argocd
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "fleet-metrics-argocd"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
