# A Service without endpoints: connections to it are refused at once.
apiVersion: v1
kind: Service
metadata:
  name: empty
spec:
  type: NodePort
  clusterIP: 10.96.0.81
  ports:
    - port: 80
      nodePort: 30081
