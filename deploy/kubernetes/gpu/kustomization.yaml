apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: deployment.yaml
images:
  # Built with --build-arg TORCH_BUILD=cu130.
  - name: registry.example.com/lossd
    newTag: 0.1.0-cuda
