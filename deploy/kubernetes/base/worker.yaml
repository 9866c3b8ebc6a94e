# A StatefulSet, so that a worker keeps its name and its weights across restarts.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: worker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      # --drain-timeout, then time to exit.
      terminationGracePeriodSeconds: 135
      # Service links would set TUTTI_PORT, after the Service `tutti`, to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: worker}
      containers:
        - name: worker
          image: tutti-worker-cpu:0.1.0
          env:
            - {name: TUTTI_MODEL, value: SmolLM2-135M-Instruct}
            # Either will do. A node learns of the others, however many, through Redis.
            - name: TUTTI_JOIN
              value: coordinator-0.coordinator:50051,coordinator-1.coordinator:50051
            - name: TUTTI_JOIN_TOKEN
              valueFrom:
                secretKeyRef: {name: tutti, key: JOIN_TOKEN}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tutti, key: HF_TOKEN, optional: true}
            # Without a CPU limit, the default would be every core of the machine.
            - name: TUTTI_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - {name: TUTTI_LOG_FORMAT, value: json}
          ports:
            - {name: probes, containerPort: 8001}
          # /health answers during a download, and while every coordinator is down.
          startupProbe:
            httpGet: {path: /health, port: probes}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: probes}
            timeoutSeconds: 10
            failureThreshold: 6
          # A rollout stops the next worker only once this one has loaded and joined.
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: worker}
