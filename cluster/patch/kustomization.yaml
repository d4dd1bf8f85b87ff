# Turns an existing kube-proxy DaemonSet into Sluice. List this folder under
# "components" in the kustomization that holds the DaemonSet, and name your
# build of the image "sluice" under "images".
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: kube-proxy.yaml
