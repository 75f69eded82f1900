# For a control plane that is not the host: the way to the pods, and a token for them.
apiVersion: v1
kind: Service
metadata:
  name: fleet-metrics
  namespace: fleet-metrics
spec:
  type: ExternalName
  externalName: fleet-metrics.fleet-metrics.svc.cluster.local
---
apiVersion: v1
kind: Secret
metadata:
  name: fleet-metrics-token
  namespace: fleet-metrics
  annotations: {kubernetes.io/service-account.name: fleet-metrics}
type: kubernetes.io/service-account-token
