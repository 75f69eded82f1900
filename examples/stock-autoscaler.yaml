# Keeps `web` at 50% of its CPU requests, on a control plane that has no pods.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: web, namespace: shop}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  minReplicas: 2
  maxReplicas: 50
  metrics:
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Namespace, name: shop}
        metric:
          name: fleet-total:cpu-utilization
          selector:
            matchLabels: {app: web}
        target: {type: AverageValue, averageValue: "50"}
