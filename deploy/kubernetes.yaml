# See docs/deployment.md. It needs an image from deploy/Dockerfile, and a secret:
#   kubectl create secret generic nemo-inference --from-literal=api-key=KEY
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nemo-inference
spec:
  replicas: 1
  selector:
    matchLabels: {app: nemo-inference}
  template:
    metadata:
      labels: {app: nemo-inference}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "5555"
    spec:
      terminationGracePeriodSeconds: 80  # the preStop hook, --shutdown-grace, and 10 s for the last step and replies
      enableServiceLinks: false  # or the Service below would set NEMO_INFERENCE_PORT to a URL
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: nemo-inference:cpu
          args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, --public-metrics, --shutdown-grace, "60"]
          env:
            - name: NEMO_INFERENCE_API_KEY
              valueFrom:
                secretKeyRef: {name: nemo-inference, key: api-key}
          ports:
            - {name: http, containerPort: 5555}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:  # requests still arrive until the Service has dropped the pod
              exec: {command: [sleep, "5"]}
          resources:  # for GPUs, use the cuda image, and add nvidia.com/gpu to the limits
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, emptyDir: {}}  # downloaded models and the Batch API's state; a volume claim would keep them
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: nemo-inference
spec:
  selector: {app: nemo-inference}
  ports:
    - {name: http, port: 80, targetPort: http}
