# A long-lived CA signs the serving certificate, so that a renewal does not change caBundle.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: fleet-metrics-root, namespace: fleet-metrics}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: fleet-metrics-ca, namespace: fleet-metrics}
spec:
  isCA: true
  commonName: fleet-metrics-ca
  duration: 87600h
  secretName: fleet-metrics-ca
  issuerRef: {name: fleet-metrics-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: fleet-metrics-ca, namespace: fleet-metrics}
spec:
  ca: {secretName: fleet-metrics-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: fleet-metrics-tls, namespace: fleet-metrics}
spec:
  # The aggregator checks this name, whatever host it dials.
  dnsNames: [fleet-metrics.fleet-metrics.svc]
  secretName: fleet-metrics-tls
  issuerRef: {name: fleet-metrics-ca}
