# For one cluster that is both the host and the control plane, with the karmada inventory.
# These files are also built into `fleet-metrics enable` and read by the Helm chart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespaces.yaml
  - access.yaml
  - checkpoint.yaml
  - inventories/karmada.yaml
  - workload.yaml
  - api-services.yaml
