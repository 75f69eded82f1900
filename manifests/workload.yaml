apiVersion: v1
kind: Service
metadata:
  name: fleet-metrics
  namespace: fleet-metrics
  labels: {app.kubernetes.io/name: fleet-metrics}
spec:
  selector: {app.kubernetes.io/name: fleet-metrics}
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: metrics, port: 8080, targetPort: metrics}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fleet-metrics
  namespace: fleet-metrics
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-metrics}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleet-metrics}
    spec:
      serviceAccountName: fleet-metrics
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: fleet-metrics}
      containers:
        - name: fleet-metrics
          image: fleet-metrics:0.1.0
          workingDir: /etc/fleet-metrics
          args:
            - --secure-port=8443
            - --cert-dir=tls
            - --logging-format=json
            - --checkpoint-namespace=fleet-metrics
            - --inventory=karmada
          ports:
            - {name: https, containerPort: 8443}
            - {name: metrics, containerPort: 8080}
          # For about 200,000 pods and 6,800 autoscalers; docs/performance.md has the sizing rule.
          resources:
            requests: {cpu: 200m, memory: 192Mi}
            # Half of this is the default --memory-limit, and enough for two million pods.
            limits: {memory: 2Gi}
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 3
            timeoutSeconds: 5
          # The first 30 seconds may go to waiting for the control plane.
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tls, mountPath: /etc/fleet-metrics/tls, readOnly: true}
            - {name: files, mountPath: /etc/fleet-metrics/files, readOnly: true}
      volumes:
        # Without this Secret the server signs its own certificate.
        - name: tls
          secret:
            secretName: fleet-metrics-tls
            optional: true
            items:
              - {key: tls.crt, path: apiserver.crt}
              - {key: tls.key, path: apiserver.key}
        # For flags such as --config=files/config.yaml.
        - name: files
          secret: {secretName: fleet-metrics-files, optional: true}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fleet-metrics
  namespace: fleet-metrics
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-metrics}
