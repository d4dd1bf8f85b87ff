# A kustomization: the shipped DaemonSet with the test's image.
resources: [cluster/standalone]
images:
  - {name: sluice, newTag: "${SLUICE_TAG}"}
patches:
  # The conntrack table's size is a setting of the host, which kind's nodes share.
  - target: {kind: DaemonSet, name: sluice}
    patch: |
      - {op: add, path: /spec/template/spec/initContainers/0/args/-, value: --conntrack-max-per-core=0}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --conntrack-max-per-core=0}
