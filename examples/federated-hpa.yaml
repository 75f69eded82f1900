# Keeps `web` at 50% of its CPU requests, and at 20 waiting orders for each pod.
apiVersion: autoscaling.karmada.io/v1alpha1
kind: FederatedHPA
metadata: {name: web, namespace: shop}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  minReplicas: 2
  maxReplicas: 50
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 50}
    # The members' external metric `queue_length`. Leave this out if they have none.
    - type: Pods
      pods:
        metric:
          name: external:queue_length
          selector:
            matchLabels: {queue: orders}
        target: {type: AverageValue, averageValue: "20"}
