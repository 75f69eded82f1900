# What a member's credentials need. Apply it in the member, and bind it to those credentials: with a
# ClusterRoleBinding for the whole cluster, or with a RoleBinding for one namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-member
rules:
  - apiGroups: [metrics.k8s.io, custom.metrics.k8s.io, external.metrics.k8s.io]
    resources: ["*"]
    verbs: [get, list]
  # The index keeps names and labels. Totals also need the requests and readiness of pods.
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [list, watch]
  # Its UID shows when one cluster is listed twice.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
