# For each member: has its own KEDA run one worker for every 10 jobs of its share.
# In the URL, put the control plane's address, and this member's name in place of member1.
# The Secret share-reader is a copy of the control plane's.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {name: share-reader, namespace: shop}
spec:
  secretTargetRef:
    - {parameter: token, name: share-reader, key: token}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker, namespace: shop}
spec:
  scaleTargetRef: {name: worker}
  maxReplicaCount: 50
  triggers:
    - type: metrics-api
      metricType: AverageValue
      authenticationRef: {name: share-reader}
      metadata:
        url: https://control-plane.example.com:6443/apis/custom.metrics.k8s.io/v1beta2/namespaces/shop/metrics/fleet-share:jobs?metricLabelSelector=fleet-metrics/for%3Dmember1
        valueLocation: items.0.value
        targetValue: "10"
        authMode: bearer
