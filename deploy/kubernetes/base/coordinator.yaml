# For clients. It leads only to coordinators that can serve a model.
apiVersion: v1
kind: Service
metadata:
  name: tutti
spec:
  selector: {app: coordinator}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For nodes, which dial each coordinator by its own name.
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  clusterIP: None
  # A coordinator is not ready until a node has joined it.
  publishNotReadyAddresses: true
  selector: {app: coordinator}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  serviceName: coordinator
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: coordinator}
  template:
    metadata:
      labels: {app: coordinator}
    spec:
      # The preStop pause, then --drain-timeout, then time to exit.
      terminationGracePeriodSeconds: 140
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
            matchLabels: {app: coordinator}
      containers:
        - name: coordinator
          image: tutti-coordinator:0.1.0
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: tutti, key: REDIS_PASSWORD}
            - {name: TUTTI_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379"}
            - {name: TUTTI_ADVERTISE, value: "$(POD).coordinator"}
            # Add your Ingress's name. `tutti.tutti` is the Service, from another namespace.
            - name: TUTTI_ALLOW_HOST
              value: tutti tutti.tutti *.tutti.svc *.tutti.svc.cluster.local
            - {name: TUTTI_LOG_FORMAT, value: json}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # New connections arrive until every proxy has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /data/secrets.json, subPath: SECRETS_JSON, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret:
            secretName: tutti
            defaultMode: 0440
            items: [{key: SECRETS_JSON, path: SECRETS_JSON}]
        - {name: tmp, emptyDir: {}}
  # For the responses that are stored while Redis is down.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coordinator
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: coordinator}
