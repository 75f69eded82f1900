# Has KEDA on the control plane scale the Deployment `vllm`, from zero and back. KEDA reads the metrics
# with the token of the service account below, and has to trust the control plane's CA.
apiVersion: v1
kind: ServiceAccount
metadata: {name: vllm-reader, namespace: llm}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: vllm-reader
  namespace: llm
  annotations: {kubernetes.io/service-account.name: vllm-reader}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: vllm-reader, namespace: llm}
rules:
  - apiGroups: [custom.metrics.k8s.io]
    resources: [metrics]
    resourceNames:
      - fleet-total:vllm:num_requests_waiting
      - fleet-total:vllm:num_requests_running
      - fleet-total:vllm:kv_cache_usage_perc
    verbs: [get]
  # A total also needs the right to the metric that it adds up.
  - apiGroups: [custom.metrics.k8s.io]
    resources:
      - pods/vllm:num_requests_waiting
      - pods/vllm:num_requests_running
      - pods/vllm:kv_cache_usage_perc
      - services/llm_d_epp_flow_control_queue_size
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: vllm-reader, namespace: llm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vllm-reader}
subjects:
  - {kind: ServiceAccount, name: vllm-reader, namespace: llm}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {name: vllm-reader, namespace: llm}
spec:
  secretTargetRef:
    - {parameter: token, name: vllm-reader, key: token}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: vllm, namespace: llm}
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 0
  maxReplicaCount: 20
  pollingInterval: 1
  cooldownPeriod: 300
  triggers:
    # At zero replicas only the gateway sees the demand. Org--Model stands for Org/Model.
    - name: gateway
      type: metrics-api
      metricType: AverageValue
      authenticationRef: {name: vllm-reader}
      metadata:
        url: https://karmada-apiserver.karmada-system.svc.cluster.local:5443/apis/custom.metrics.k8s.io/v1beta2/namespaces/llm/services/vllm-epp/llm_d_epp_flow_control_queue_size?metricLabelSelector=model_name%3DOrg--Model
        valueLocation: items.0.value
        authMode: bearer
        targetValue: "20"
        activationTargetValue: "0"
    # One replica for every five requests that wait in vLLM.
    - name: waiting
      type: metrics-api
      metricType: AverageValue
      authenticationRef: {name: vllm-reader}
      metadata:
        url: https://karmada-apiserver.karmada-system.svc.cluster.local:5443/apis/custom.metrics.k8s.io/v1beta2/namespaces/llm/metrics/fleet-total:vllm:num_requests_waiting?metricLabelSelector=app%3Dvllm
        valueLocation: items.0.value
        authMode: bearer
        targetValue: "5"
        activationTargetValue: "0"
    # This keeps the last replica for as long as it has any work.
    - name: running
      type: metrics-api
      metricType: AverageValue
      authenticationRef: {name: vllm-reader}
      metadata:
        url: https://karmada-apiserver.karmada-system.svc.cluster.local:5443/apis/custom.metrics.k8s.io/v1beta2/namespaces/llm/metrics/fleet-total:vllm:num_requests_running?metricLabelSelector=app%3Dvllm
        valueLocation: items.0.value
        authMode: bearer
        targetValue: "64"
        activationTargetValue: "0"
    # Each pod gives 0 to 1. What an idle pod still holds must not keep it running.
    - name: cache
      type: metrics-api
      metricType: AverageValue
      authenticationRef: {name: vllm-reader}
      metadata:
        url: https://karmada-apiserver.karmada-system.svc.cluster.local:5443/apis/custom.metrics.k8s.io/v1beta2/namespaces/llm/metrics/fleet-total:vllm:kv_cache_usage_perc?metricLabelSelector=app%3Dvllm
        valueLocation: items.0.value
        authMode: bearer
        targetValue: "0.8"
        activationTargetValue: "0.8"
