# The same cluster, with one NVIDIA GPU for each worker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - {name: tutti-worker-cpu, newName: tutti-worker-cuda}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: worker
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                env:
                  - {name: TUTTI_MODEL, value: gpt-oss-20b}
                resources:
                  requests: {memory: 16Gi}
                  limits: {memory: 16Gi, nvidia.com/gpu: 1}
