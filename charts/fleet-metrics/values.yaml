# What this release installs:
#   all            one cluster that is both the host and the control plane
#   host           the pods, where the control plane is another API server
#   control-plane  the RBAC and the APIServices on that other API server
#   agent          the agent, in a member that cannot be dialled
part: all

image: fleet-metrics:0.1.0
# Of the server. A member runs one agent.
replicas: 2
# Replaces the requests and limits in the manifests.
resources: {}
tolerations: []
nodeSelector: {}
affinity: {}
# Each is {name: SECRET}.
imagePullSecrets: []
podAnnotations: {}
podLabels: {}
# Of the server, for a cloud's workload identity.
serviceAccountAnnotations: {}
priorityClassName: ""
# Of the server. Replaces the spread over nodes in the manifests.
topologySpreadConstraints: []
# For a control plane that cannot reach pod addresses, as on EKS with an overlay network. The server
# then takes the ports 8443 and 8080 of its node.
hostNetwork: false

# More flags for the server or the agent, and files that they can name as files/NAME.
args: []
files: {}

# The values from here to `controlPlane` must be equal in a host's and its control plane's release.

# Any of karmada, admiralty, cluster-api, config-map, cluster-profile, argocd, rancher, ocm and secrets.
inventory: [karmada]
# NAMESPACE/NAME, for the config-map inventory.
inventoryConfigMap: ""
argocdNamespace: argocd
# Limits admiralty, cluster-api, cluster-profile, rancher and secrets to one namespace.
inventoryNamespace: ""
# For the secrets inventory, such as istio/multiCluster=true.
inventorySecretSelector: ""
ocm:
  serviceAccount: fleet-metrics
  # The URL of cluster-proxy's user server. Without it the members are dialled directly.
  clusterProxy: ""
acceptAgents: false
externalMetrics: false
metricsV1: false

# For the part `host`: the control plane as pods reach it, and the Secret fleet-metrics-token there.
controlPlane:
  server: ""
  # Both in base64, as they stand in that Secret.
  token: ""
  caBundle: ""

# For the part `control-plane`.
host:
  clusterDomain: cluster.local
  # `ca.crt` of the host's Secret fleet-metrics-tls, in base64. Until it is set, no API is registered.
  caBundle: ""

# Makes a certificate at the first install, and keeps it. Without one the aggregator does not
# verify the server. `helm template` makes a new one each time, so for GitOps use one of the next two.
generateCertificate: true
certManager:
  enabled: false
# Your own Secret, with tls.crt and tls.key for fleet-metrics.NAMESPACE.svc, and its CA in base64.
tls:
  secretName: ""
  caBundle: ""

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# For the part `agent`.
agent:
  # By default the name in karmada-agent's certificate.
  clusterName: ""
  # The member's Secret with a kubeconfig for the control plane. It is not used if `files` has one
  # named kubeconfig.
  karmadaSecret: karmada-system/karmada-kubeconfig
  allowNodeProxy: false
  allowPodProxy: false
  # Each is NAMESPACE/NAME:PORT.
  allowServiceProxy: []
