# Has Karmada run the agent in the members with a label. Apply it on the control plane, with the
# output of `fleet-metrics agent --dry-run --image IMAGE`.
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterPropagationPolicy
metadata:
  name: fleet-metrics-agent
spec:
  resourceSelectors:
    - {apiVersion: v1, kind: ServiceAccount, namespace: fleet-metrics-agent, name: fleet-metrics-agent}
    - {apiVersion: v1, kind: ConfigMap, namespace: fleet-metrics-agent, name: fleet-metrics-agent}
    - {apiVersion: apps/v1, kind: Deployment, namespace: fleet-metrics-agent, name: fleet-metrics-agent}
    - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, name: fleet-metrics-agent}
    - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, name: fleet-metrics-agent}
  placement:
    clusterAffinity:
      # Label those members with `kubectl label cluster NAME fleet-metrics/agent=true`.
      labelSelector:
        matchLabels: {fleet-metrics/agent: "true"}
