# Needs the Secret `tutti` in this namespace; docs/deployment.md has the command that makes it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tutti
resources:
  - coordinator.yaml
  - redis.yaml
  - worker.yaml
