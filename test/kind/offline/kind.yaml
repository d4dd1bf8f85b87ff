# Continues cluster/kind.yaml, which ends inside "networking", for the node
# image that hack/kind-images.sh builds. That has no CNI image and no CoreDNS.
  disableDefaultCNI: true
kubeadmConfigPatches:
  - |
    kind: ClusterConfiguration
    etcd:
      local:
        imageTag: 3.4.23-0
    # A busy machine must not cost these their leases.
    controllerManager:
      extraArgs:
        leader-elect: "false"
    scheduler:
      extraArgs:
        leader-elect: "false"
  - |
    kind: InitConfiguration
    skipPhases: [preflight, addon/coredns]
    patches:
      directory: /kind/patches
  - |
    kind: KubeletConfiguration
    cgroupDriver: cgroupfs
    cgroupRoot: /
    oomScoreAdj: 0
    maxOpenFiles: 4096
  - |
    kind: KubeProxyConfiguration
    # The table's size is a setting of the host.
    conntrack:
      maxPerCore: 0
