# Sluice for a cluster without kube-proxy. Its pods wait for a ConfigMap that
# describes the cluster:
#
#   kubectl -n kube-system create configmap sluice \
#     --from-literal=apiHost=HOST --from-literal=apiPort=6443 --from-literal=clusterCIDR=CIDR
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - daemonset.yaml
