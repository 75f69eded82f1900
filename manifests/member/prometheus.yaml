# Lets a member's credentials query its Prometheus, and no other Service. The namespace and the name
# are those of `service` in the config file, here monitoring/prometheus:9090.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: fleet-metrics-prometheus, namespace: monitoring}
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["prometheus:9090"], verbs: [get]}
