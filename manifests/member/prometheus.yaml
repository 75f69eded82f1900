# Lets a member's credentials query its Prometheus, and no other Service. The name is that of
# `service` in the config file, here monitoring/prometheus:9090. Bind it with a RoleBinding in that
# Service's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-prometheus
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["prometheus:9090"], verbs: [get]}
