apiVersion: v1
kind: Service
metadata: {name: site}
spec:
  clusterIP: 10.96.0.110
  selector: {app: web}
  ports:
    - {name: dns, protocol: UDP, port: 53, targetPort: 5353}
    - {name: http, protocol: TCP, port: 80, targetPort: 8081}
