# What `enable --karmada-kubeconfig=… -n metering --agents --dry-run` printed at commit 36c4832.
# Not shown: the Secrets fleet-metrics-tls and fleet-metrics-files on the host, and each caBundle.
---
# On the host
apiVersion: v1
kind: Namespace
metadata:
  labels:
    namespace.karmada.io/skip-auto-propagation: "true"
  name: metering
---
# On the control plane
apiVersion: v1
kind: Namespace
metadata:
  labels:
    namespace.karmada.io/skip-auto-propagation: "true"
  name: metering
---
# On the control plane
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics
  namespace: metering
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics
rules:
- apiGroups:
  - authentication.k8s.io
  resources:
  - tokenreviews
  verbs:
  - create
- apiGroups:
  - authorization.k8s.io
  resources:
  - subjectaccessreviews
  verbs:
  - create
- apiGroups:
  - ""
  resourceNames:
  - kube-system
  resources:
  - namespaces
  verbs:
  - get
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: fleet-metrics
subjects:
- kind: ServiceAccount
  name: fleet-metrics
  namespace: metering
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics
  namespace: kube-system
rules:
- apiGroups:
  - ""
  resourceNames:
  - extension-apiserver-authentication
  resources:
  - configmaps
  verbs:
  - list
  - watch
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: fleet-metrics
subjects:
- kind: ServiceAccount
  name: fleet-metrics
  namespace: metering
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics-agents
rules:
- apiGroups:
  - metrics.k8s.io
  resources:
  - agents/proxy
  verbs:
  - create
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics-agents
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: fleet-metrics-agents
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:karmada:agents
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics-replicas
rules:
- apiGroups:
  - metrics.k8s.io
  resources:
  - replicas/proxy
  verbs:
  - create
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics-replicas
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: fleet-metrics-replicas
subjects:
- kind: ServiceAccount
  name: fleet-metrics
  namespace: metering
---
# On the control plane
apiVersion: v1
kind: Namespace
metadata:
  name: karmada-cluster
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics-karmada
rules:
- apiGroups:
  - cluster.karmada.io
  resources:
  - clusters
  verbs:
  - list
  - watch
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics-karmada
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: fleet-metrics-karmada
subjects:
- kind: ServiceAccount
  name: fleet-metrics
  namespace: metering
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics-karmada
  namespace: karmada-cluster
rules:
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - list
  - watch
---
# On the control plane
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics-karmada
  namespace: karmada-cluster
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: fleet-metrics-karmada
subjects:
- kind: ServiceAccount
  name: fleet-metrics
  namespace: metering
---
# On the control plane
apiVersion: v1
kind: Service
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics
  namespace: metering
spec:
  externalName: fleet-metrics.metering.svc.cluster.local
  type: ExternalName
---
# On the control plane
apiVersion: v1
kind: Secret
metadata:
  annotations:
    kubernetes.io/service-account.name: fleet-metrics
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics-token
  namespace: metering
type: kubernetes.io/service-account-token
---
# On the host
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/name: fleet-metrics
    fleet-metrics/installed-for: metering
  name: fleet-metrics
  namespace: metering
spec:
  ports:
  - name: https
    port: 443
    targetPort: https
  - name: metrics
    port: 8080
    targetPort: metrics
  selector:
    app.kubernetes.io/name: fleet-metrics
---
# On the host
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics
  namespace: metering
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: fleet-metrics
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fleet-metrics
    spec:
      automountServiceAccountToken: false
      containers:
      - args:
        - --secure-port=8443
        - --cert-dir=tls
        - --logging-format=json
        - --kubeconfig=files/kubeconfig
        - --inventory=karmada
        - --accept-agents
        image: fleet-metrics:0.1.0
        livenessProbe:
          httpGet:
            path: /livez
            port: https
            scheme: HTTPS
          initialDelaySeconds: 30
          timeoutSeconds: 5
        name: fleet-metrics
        ports:
        - containerPort: 8443
          name: https
        - containerPort: 8080
          name: metrics
        readinessProbe:
          httpGet:
            path: /readyz
            port: https
            scheme: HTTPS
          periodSeconds: 3
          timeoutSeconds: 5
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 200m
            memory: 192Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /etc/fleet-metrics/tls
          name: tls
          readOnly: true
        - mountPath: /etc/fleet-metrics/files
          name: files
          readOnly: true
        workingDir: /etc/fleet-metrics
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: default
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: fleet-metrics
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - name: tls
        secret:
          items:
          - key: tls.crt
            path: apiserver.crt
          - key: tls.key
            path: apiserver.key
          optional: false
          secretName: fleet-metrics-tls
      - name: files
        secret:
          optional: true
          secretName: fleet-metrics-files
---
# On the host
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: fleet-metrics
  namespace: metering
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: fleet-metrics
---
# On the control plane
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: v1beta1.metrics.k8s.io
spec:
  caBundle: ""
  group: metrics.k8s.io
  groupPriorityMinimum: 100
  service:
    name: fleet-metrics
    namespace: metering
    port: 443
  version: v1beta1
  versionPriority: 200
---
# On the control plane
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: v1beta1.custom.metrics.k8s.io
spec:
  caBundle: ""
  group: custom.metrics.k8s.io
  groupPriorityMinimum: 100
  service:
    name: fleet-metrics
    namespace: metering
    port: 443
  version: v1beta1
  versionPriority: 200
---
# On the control plane
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  labels:
    fleet-metrics/installed-for: metering
  name: v1beta2.custom.metrics.k8s.io
spec:
  caBundle: ""
  group: custom.metrics.k8s.io
  groupPriorityMinimum: 100
  service:
    name: fleet-metrics
    namespace: metering
    port: 443
  version: v1beta2
  versionPriority: 200
