# A kustomization: the cluster's own DaemonSet with the shipped patch.
resources: [kube-proxy.yaml]
components: [cluster/patch]
images:
  - {name: sluice, newTag: "${SLUICE_TAG}"}
