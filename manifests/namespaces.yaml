apiVersion: v1
kind: Namespace
metadata:
  name: fleet-metrics
  # Karmada copies every other namespace into all members.
  labels: {namespace.karmada.io/skip-auto-propagation: "true"}
