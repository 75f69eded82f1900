# The base of `fleet-metrics agent --dry-run`, which adds the rules and the flags.
apiVersion: v1
kind: Namespace
metadata:
  name: fleet-metrics-agent
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fleet-metrics-agent
  namespace: fleet-metrics-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-metrics-agent
rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleet-metrics-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fleet-metrics-agent}
subjects:
  - {kind: ServiceAccount, name: fleet-metrics-agent, namespace: fleet-metrics-agent}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fleet-metrics-agent
  namespace: fleet-metrics-agent
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-metrics-agent}
  # The new agent has found every replica before the old one stops.
  minReadySeconds: 15
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleet-metrics-agent}
    spec:
      serviceAccountName: fleet-metrics-agent
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: fleet-metrics:0.1.0
          workingDir: /etc/fleet-metrics
          args: [agent, --logging-format=json]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: files, mountPath: /etc/fleet-metrics/files, readOnly: true}
      volumes:
        - name: files
          projected:
            sources:
              - secret: {name: fleet-metrics-agent, optional: true}
              - configMap: {name: fleet-metrics-agent, optional: true}
