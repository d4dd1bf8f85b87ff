# Generated from cluster/chart by "make manifests". Do not edit.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
      annotations:
        kubectl.kubernetes.io/default-container: sluice
    spec:
      serviceAccountName: sluice
      priorityClassName: system-node-critical
      hostNetwork: true
      # The cluster's DNS is a Service, which does not work before Sluice runs.
      dnsPolicy: Default
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        # Only a privileged container can write /proc/sys. This one sets the
        # conntrack sysctls and route_localnet, and exits.
        - name: sysctls
          image: sluice:dev
          command: [/usr/local/bin/sluice]
          args:
            - --init-only
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
      containers:
        - name: sluice
          image: sluice:dev
          command: [/usr/local/bin/sluice]
          args:
            - --hostname-override=$(NODE_NAME)
            - --cluster-cidr=$(CLUSTER_CIDR)
            # What the kubelet gives this priority class; less takes SYS_RESOURCE.
            - --oom-score-adj=-997
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: CLUSTER_CIDR
              valueFrom:
                configMapKeyRef: {name: sluice, key: clusterCIDR}
            # The API server's real address: its ClusterIP leads nowhere until
            # Sluice has written the rules for it.
            - name: KUBERNETES_SERVICE_HOST
              valueFrom:
                configMapKeyRef: {name: sluice, key: apiHost}
            - name: KUBERNETES_SERVICE_PORT
              valueFrom:
                configMapKeyRef: {name: sluice, key: apiPort}
          readinessProbe:
            httpGet: {path: /readyz, port: 10256}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: 10256}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              # NET_ADMIN for rules and conntrack; NET_RAW because the legacy
              # backend talks to the kernel through a raw socket.
              add: [NET_ADMIN, NET_RAW]
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: run, mountPath: /run/sluice}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: run
          emptyDir: {medium: Memory}
        - name: tmp
          emptyDir: {medium: Memory}
