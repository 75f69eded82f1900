# Scales the Deployment `vllm` without KEDA. From Kubernetes 1.37, minReplicas can be 0.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: vllm, namespace: llm}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: vllm}
  minReplicas: 1
  maxReplicas: 20
  metrics:
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Service, name: vllm-epp}
        metric:
          name: llm_d_epp_flow_control_queue_size
          selector:
            matchLabels: {model_name: Org--Model}
        target: {type: AverageValue, averageValue: "20"}
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Namespace, name: llm}
        metric:
          name: fleet-total:vllm:num_requests_waiting
          selector:
            matchLabels: {app: vllm}
        target: {type: AverageValue, averageValue: "5"}
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Namespace, name: llm}
        metric:
          name: fleet-total:vllm:num_requests_running
          selector:
            matchLabels: {app: vllm}
        target: {type: AverageValue, averageValue: "64"}
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Namespace, name: llm}
        metric:
          name: fleet-total:vllm:kv_cache_usage_perc
          selector:
            matchLabels: {app: vllm}
        target: {type: AverageValue, averageValue: "800m"}
