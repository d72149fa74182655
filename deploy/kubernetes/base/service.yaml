apiVersion: v1
kind: Service
metadata:
  name: lossd
spec:
  selector:
    app.kubernetes.io/name: lossd
  ports:
    - name: http
      port: 8000
      targetPort: http
