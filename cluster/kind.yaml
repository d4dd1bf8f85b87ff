# A two-node cluster with stock kube-proxy, in which to try Sluice:
#
#   kind create cluster --config cluster/kind.yaml
#   make image && kind load docker-image sluice:dev
#   make plugin && bin/kubectl-sluice swap --image sluice:dev
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
  - role: worker
networking:
  kubeProxyMode: iptables
