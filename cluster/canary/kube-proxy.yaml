# Keeps kube-proxy off every node that has the label node-proxy, whatever its value:
#
#   kubectl -n kube-system patch ds/kube-proxy --patch-file cluster/canary/kube-proxy.yaml
#
# The patch replaces the DaemonSet's nodeSelectorTerms. If it has any, add this
# expression to each of them instead.
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: node-proxy, operator: DoesNotExist}
