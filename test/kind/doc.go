// Package kind tests Sluice's image and manifests in a real two-node cluster:
// it swaps kube-proxy for Sluice and back under traffic, and fails on any lost
// request. The tests have the build tag "kind". Run them with "make e2e-kind",
// which creates the cluster and deletes it afterwards.
package kind
