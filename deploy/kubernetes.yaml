# docs/deployment.md explains the probes, and makes the image and the secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep
spec:
  replicas: 2
  progressDeadlineSeconds: 3600 # a new pod downloads the model
  selector:
    matchLabels: {app: lockstep}
  template:
    metadata:
      labels: {app: lockstep}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 80 # the preStop sleep, then --drain-timeout, then time to exit
      shareProcessNamespace: true # the pause process then reaps the ranks of an engine that has died
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lockstep
          image: lockstep:0.1.0
          command: [lockstep]
          args:
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            - --tp=2
            - --host=0.0.0.0
            - --port=8000
            - --drain-timeout=60
            - --incident-dir=/var/lib/lockstep/incidents
          env:
            - name: HOME # models and compiled kernels go under it
              value: /var/cache/lockstep
            - name: LOCKSTEP_API_KEY
              valueFrom:
                secretKeyRef: {name: lockstep, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # only until the port is bound: /live does not wait for the model
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe: # four failures span 15 s, so a recovery does not take the pod out of the Service
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 4
          lifecycle:
            preStop: # SIGTERM rejects new requests at once, so first let proxies learn that the pod is leaving
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi} # the threads and the KV cache are sized from these
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/lockstep}
            - {name: incidents, mountPath: /var/lib/lockstep}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm} # only NCCL needs it
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: incidents, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector: {app: lockstep}
  ports:
    - {name: http, port: 8000, targetPort: http}
