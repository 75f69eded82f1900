# The replicas share one ConfigMap, in the namespace that --checkpoint-namespace names. Whoever can
# write it can raise autoscalers' values, so give nobody else that right.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleet-metrics-checkpoint
  namespace: fleet-metrics
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [fleet-metrics-checkpoint], verbs: [list, watch, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fleet-metrics-checkpoint
  namespace: fleet-metrics
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "fleet-metrics-checkpoint"}
subjects:
  - kind: ServiceAccount
    name: fleet-metrics
    namespace: fleet-metrics
