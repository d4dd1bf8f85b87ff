# Debian's etcd 3.4 has no /livez and /readyz.
spec:
  containers:
    - name: etcd
      startupProbe:
        httpGet: {path: /health}
      livenessProbe:
        httpGet: {path: /health}
      readinessProbe:
        httpGet: {path: /health}
