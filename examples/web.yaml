# A Service with three backends. With no API server to allocate them, the
# cluster IP and the NodePort are written out.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: NodePort
  clusterIP: 10.96.0.80
  ports:
    - name: http
      port: 80
      targetPort: 8080
      nodePort: 30080
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - name: http
    port: 8080
endpoints:
  - addresses: [10.244.0.2]
    nodeName: demo
    conditions: {ready: true}
  - addresses: [10.244.0.3]
    nodeName: demo
    conditions: {ready: true}
  - addresses: [10.244.0.4]
    nodeName: demo
    conditions: {ready: true}
