# Has KEDA on the control plane keep `web` at 50% of its CPU requests. KEDA reads the total with the
# token of the service account below, and has to trust the control plane's CA.
apiVersion: v1
kind: ServiceAccount
metadata: {name: total-reader, namespace: shop}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: total-reader
  namespace: shop
  annotations: {kubernetes.io/service-account.name: total-reader}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: total-reader, namespace: shop}
rules:
  - apiGroups: [custom.metrics.k8s.io]
    resources: [metrics]
    resourceNames: ["fleet-total:cpu-utilization"]
    verbs: [get]
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: total-reader, namespace: shop}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: total-reader}
subjects:
  - {kind: ServiceAccount, name: total-reader, namespace: shop}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {name: total-reader, namespace: shop}
spec:
  secretTargetRef:
    - {parameter: token, name: total-reader, key: token}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: web, namespace: shop}
spec:
  scaleTargetRef: {name: web}
  minReplicaCount: 2
  maxReplicaCount: 50
  triggers:
    - type: metrics-api
      metricType: AverageValue
      authenticationRef: {name: total-reader}
      metadata:
        url: https://karmada-apiserver.karmada-system.svc.cluster.local:5443/apis/custom.metrics.k8s.io/v1beta2/namespaces/shop/metrics/fleet-total:cpu-utilization?metricLabelSelector=app%3Dweb
        valueLocation: items.0.value
        targetValue: "50"
        authMode: bearer
