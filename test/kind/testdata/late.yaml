# A Service made while the test runs, to show that the proxy follows the API.
apiVersion: v1
kind: Service
metadata:
  name: late
  finalizers: [example.com/hold]
spec:
  type: NodePort
  clusterIP: 10.96.0.104
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080, nodePort: 30014}]
