apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
configMapGenerator:
  - name: lossd
    literals:
      # Replicas share nothing but this.
      - LOSSD_STORE=s3://your-bucket/lossd
      - AWS_REGION=us-east-1
      # These keep a pod within the memory limit of deployment.yaml; change them together.
      - LOSSD_MAX_MEMORY=3GiB
      - LOSSD_MAX_IN_FLIGHT=1GiB
      - LOSSD_MAX_BODY=512MiB
      - LOSSD_MAX_REPLY=512MiB
images:
  - name: lossd
    newName: registry.example.com/lossd
    newTag: 0.1.0
