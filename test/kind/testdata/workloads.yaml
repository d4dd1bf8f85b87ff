# The test fills in the ${...} names. Addresses are fixed so that it can spell
# them out; they lie in the part of kind's Service range kept for that.
# Without a request for CPU, a pod on a busy machine can stall until a request is lost.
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
          resources: {requests: {cpu: 100m}}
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
          resources: {requests: {cpu: 100m}}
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
      containers:
        - {name: traffic, image: "${TRAFFIC_IMAGE}", command: [/traffic, serve], resources: {requests: {cpu: 100m}}}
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
      containers:
        - {name: traffic, image: "${TRAFFIC_IMAGE}", command: [/traffic, serve], resources: {requests: {cpu: 100m}}}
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
# Enough frontends for chains that only Sluice has, which a rollback must collect.
apiVersion: v1
kind: Service
metadata: {name: wide}
spec:
  selector: {app: single}
  ports: [
    {name: p1, port: 1}, {name: p2, port: 2}, {name: p3, port: 3}, {name: p4, port: 4},
    {name: p5, port: 5}, {name: p6, port: 6}, {name: p7, port: 7}, {name: p8, port: 8},
    {name: p9, port: 9}, {name: p10, port: 10}, {name: p11, port: 11}, {name: p12, port: 12},
    {name: p13, port: 13}, {name: p14, port: 14}, {name: p15, port: 15}, {name: p16, port: 16},
  ]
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
---
# No flow uses it, so a planted fault may break it.
apiVersion: v1
kind: Service
metadata: {name: fragile}
spec:
  type: NodePort
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080, nodePort: 30015}]
