apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-proxy
  namespace: kube-system
spec:
  template:
    spec:
      containers:
        - name: kube-proxy
          image: sluice:dev
          # Holds the roll-out at each node until its rules are in the kernel.
          # kube-proxy has no /readyz: remove the probe together with the image.
          readinessProbe:
            httpGet:
              path: /readyz
              port: 10256
            periodSeconds: 2
            timeoutSeconds: 2
