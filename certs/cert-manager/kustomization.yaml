# The manifests, with a certificate that cert-manager issues, renews and puts into the APIServices.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../manifests
  - certificates.yaml
patches:
  - target: {kind: APIService}
    patch: |
      - op: remove
        path: /spec/insecureSkipTLSVerify
      - op: add
        path: /metadata/annotations
        value: {cert-manager.io/inject-ca-from: fleet-metrics/fleet-metrics-tls}
  - target: {kind: Deployment}
    patch: |
      - op: replace
        path: /spec/template/spec/volumes/0/secret/optional
        value: false
