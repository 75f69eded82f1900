# Has what Karmada's installers give karmada-metrics-adapter: its path and flags, port 443, no user
# and no service account. Like the Helm chart's, it has an init container that needs a shell.
apiVersion: apps/v1
kind: Deployment
metadata: {name: karmada-metrics-adapter, namespace: karmada-system}
spec:
  selector:
    matchLabels: {app: adapter}
  template:
    metadata:
      labels: {app: adapter}
    spec:
      automountServiceAccountToken: false
      securityContext: {seccompProfile: {type: RuntimeDefault}}
      initContainers:
        - {name: wait, image: "localhost/helper:1", command: [/bin/sh, -c, "exit 0"]}
      containers:
        - name: any-name
          image: localhost/helper:1
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          command:
            - /bin/karmada-metrics-adapter
            - --bind-address=$(POD_IP)
            - --metrics-bind-address=$(POD_IP):8080
            - --kubeconfig=/config/karmada.config
            - --authentication-kubeconfig=/config/karmada.config
            - --authorization-kubeconfig=/config/karmada.config
            - --client-ca-file=/pki/ca.crt
            - --tls-cert-file=/pki/tls.crt
            - --tls-private-key-file=/pki/tls.key
            - --tls-min-version=VersionTLS13
            - --audit-log-path=-
          readinessProbe: {httpGet: {path: /readyz, port: 443, scheme: HTTPS}, periodSeconds: 3}
          livenessProbe: {httpGet: {path: /healthz, port: 443, scheme: HTTPS}}
          volumeMounts: [{name: config, mountPath: /config}, {name: pki, mountPath: /pki}]
      volumes:
        - {name: config, secret: {secretName: karmada-metrics-adapter-config}}
        - {name: pki, secret: {secretName: karmada-metrics-adapter-cert}}
---
apiVersion: v1
kind: Service
metadata: {name: karmada-metrics-adapter, namespace: karmada-system}
spec:
  selector: {app: adapter}
  ports: [{port: 443}]
