# Further right in a member that is the control plane itself, whose metrics-server is read directly.
# Bind it with a RoleBinding in that Service's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-control-plane
rules:
  - {apiGroups: [""], resources: [services], resourceNames: [metrics-server], verbs: [get]}
