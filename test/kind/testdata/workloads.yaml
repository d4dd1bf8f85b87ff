# The test fills in the ${...} names. Addresses are fixed so that it can spell
# them out; they lie in the part of kind's Service range kept for that.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: web}
spec:
  selector:
    matchLabels: {app: web}
  updateStrategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: web}
    spec:
      tolerations: [{operator: Exists}]
      containers:
        - name: traffic
          image: ${TRAFFIC_IMAGE}
          command: [/traffic, serve]
          readinessProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 1
            timeoutSeconds: 10
---
# One pod, on the worker only.
apiVersion: apps/v1
kind: Deployment
metadata: {name: single}
spec:
  selector:
    matchLabels: {app: single}
  template:
    metadata:
      labels: {app: single}
    spec:
      nodeName: ${WORKER}
      containers:
        - name: traffic
          image: ${TRAFFIC_IMAGE}
          command: [/traffic, serve]
          readinessProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 1
            timeoutSeconds: 10
---
# The clients: on each node a pod, and a process in the node's own network.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: pod}
spec:
  selector:
    matchLabels: {app: pod}
  template:
    metadata:
      labels: {app: pod}
    spec:
      tolerations: [{operator: Exists}]
      containers: [{name: traffic, image: "${TRAFFIC_IMAGE}", command: [/traffic, serve]}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: host}
spec:
  selector:
    matchLabels: {app: host}
  template:
    metadata:
      labels: {app: host}
    spec:
      hostNetwork: true
      tolerations: [{operator: Exists}]
      containers: [{name: traffic, image: "${TRAFFIC_IMAGE}", command: [/traffic, serve]}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  clusterIP: 10.96.0.100
  selector: {app: web}
  ports:
    - {name: tcp, protocol: TCP, port: 80, targetPort: 8080, nodePort: 30010}
    - {name: udp, protocol: UDP, port: 80, targetPort: 8080, nodePort: 30010}
---
apiVersion: v1
kind: Service
metadata: {name: sticky}
spec:
  clusterIP: 10.96.0.101
  sessionAffinity: ClientIP
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: local}
spec:
  type: NodePort
  clusterIP: 10.96.0.102
  externalTrafficPolicy: Local
  internalTrafficPolicy: Local
  selector: {app: single}
  ports: [{port: 80, targetPort: 8080, nodePort: 30012}]
---
apiVersion: v1
kind: Service
metadata: {name: single}
spec:
  type: NodePort
  clusterIP: 10.96.0.103
  selector: {app: single}
  ports: [{port: 80, targetPort: 8080, nodePort: 30013}]
