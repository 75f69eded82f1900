image: fleet-metrics:0.1.0
replicas: 2
# Replaces the requests in manifests/workload.yaml.
resources: {}

# Any of karmada, admiralty, cluster-api, config-map, cluster-profile and argocd.
inventory: [karmada]
# NAMESPACE/NAME, for the config-map inventory.
inventoryConfigMap: ""
argocdNamespace: argocd

# More flags for the server, and files that they can name as files/NAME.
args: []
files: {}

externalMetrics: false
metricsV1: false

# Makes a certificate at the first install, and keeps it. Without one the aggregator does not
# verify the server.
generateCertificate: true
