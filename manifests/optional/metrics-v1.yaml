# For clients of Kubernetes 1.37 and later.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.metrics.k8s.io
spec:
  group: metrics.k8s.io
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 200
  insecureSkipTLSVerify: true
  service:
    name: fleet-metrics
    namespace: fleet-metrics
    port: 443
