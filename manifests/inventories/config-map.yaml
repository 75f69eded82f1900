# Replace config-map-namespace. Secrets in another namespace need a copy there.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleet-metrics-config-map
  namespace: config-map-namespace
rules:
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fleet-metrics-config-map
  namespace: config-map-namespace
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "fleet-metrics-config-map"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
