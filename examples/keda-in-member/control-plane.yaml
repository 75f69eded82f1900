# For the control plane: a token that can read the members' shares of the metric `jobs`, and no more.
apiVersion: v1
kind: ServiceAccount
metadata: {name: share-reader, namespace: shop}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: share-reader
  namespace: shop
  annotations: {kubernetes.io/service-account.name: share-reader}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: share-reader, namespace: shop}
rules:
  - apiGroups: [custom.metrics.k8s.io]
    resources: [metrics]
    resourceNames: ["fleet-share:jobs"]
    verbs: [get]
  # A share also needs the right to the value that it divides.
  - apiGroups: [external.metrics.k8s.io]
    resources: [jobs]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: share-reader, namespace: shop}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: share-reader}
subjects:
  - {kind: ServiceAccount, name: share-reader, namespace: shop}
