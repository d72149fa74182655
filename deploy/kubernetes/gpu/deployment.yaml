apiVersion: apps/v1
kind: Deployment
metadata:
  name: lossd
spec:
  strategy:
    # A new pod may have to wait for an old one's GPU.
    rollingUpdate:
      maxUnavailable: 1
      maxSurge: 0
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: lossd
          env:
            - name: LOSSD_DEVICE
              value: cuda
            - name: LOSSD_WORKERS # each would budget the GPU's memory as if it were alone
              value: "1"
          resources:
            limits:
              nvidia.com/gpu: "1"
