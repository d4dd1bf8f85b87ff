image:
  repository: sluice
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: ""
imagePullSecrets: []

# The API server's real address, as in "kubectl cluster-info". Its ClusterIP
# leads nowhere until Sluice has written the rules for it.
apiServer:
  host: ""
  port: 6443
# The pods' range, or a comma-separated IPv4 and IPv6 pair. Use kube-proxy's.
clusterCIDR: ""
# In place of the two above: a ConfigMap with apiHost, apiPort and clusterCIDR.
existingConfigMap: ""

# A whole KubeProxyConfiguration, as a map or as text (--set-file config=FILE).
# Its clientConnection.kubeconfig is left out. With it, existingConfigMap gives
# only the API server, and flags in extraArgs that have a key in it are ignored.
config: null

# Whose behaviour to keep: that of kube-proxy in mode iptables, nftables or ipvs.
# Empty is iptables, where the node has it.
mode: ""
# What writes the rules: iptables, nftables, or auto to follow the mode.
dataplane: auto
# More flags, for both containers, such as --conntrack-max-per-core=0.
extraArgs: []
# More variables, for both containers, such as {name: SLUICE_NODEPORT_HOLD, value: "off"}.
extraEnv: []

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
# With maxSurge, set maxUnavailable to 0: the new pod waits until the old has left.
updateStrategy:
  rollingUpdate:
    maxUnavailable: 1
podLabels: {}
podAnnotations: {}
resources:
  requests:
    cpu: 100m
    memory: 64Mi

# A privileged init container that sets the conntrack sysctls and route_localnet.
# Turn it off if your nodes set them.
sysctls:
  enabled: true

monitoring:
  # Needs the Prometheus Operator. It opens port 10249, which has no
  # authentication, on all of the node's addresses.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  # A PrometheusRule, which needs the Prometheus Operator too.
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap, labelled for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
