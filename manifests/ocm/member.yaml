# For the hub, once in each managed cluster's namespace: kubectl -n CLUSTER apply -f member.yaml
# It makes the account fleet-metrics in that cluster, and lets it read the metrics.
apiVersion: authentication.open-cluster-management.io/v1beta1
kind: ManagedServiceAccount
metadata: {name: fleet-metrics}
spec:
  rotation: {}
---
apiVersion: work.open-cluster-management.io/v1
kind: ManifestWork
metadata: {name: fleet-metrics}
spec:
  workload:
    manifests:
      - apiVersion: rbac.authorization.k8s.io/v1
        kind: ClusterRole
        metadata:
          name: fleet-metrics-member
        rules:
          - apiGroups: [metrics.k8s.io, custom.metrics.k8s.io, external.metrics.k8s.io]
            resources: ["*"]
            verbs: [get, list]
          # The index keeps names and labels. Totals also need the requests and readiness of pods.
          - apiGroups: [""]
            resources: [pods, nodes]
            verbs: [list, watch]
          # Its UID shows when one cluster is listed twice.
          - apiGroups: [""]
            resources: [namespaces]
            resourceNames: [kube-system]
            verbs: [get]
      - apiVersion: rbac.authorization.k8s.io/v1
        kind: ClusterRoleBinding
        metadata: {name: fleet-metrics-member}
        roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fleet-metrics-member}
        subjects:
          # The namespace in which the add-on managed-serviceaccount runs in the member.
          - {kind: ServiceAccount, name: fleet-metrics, namespace: open-cluster-management-agent-addon}
