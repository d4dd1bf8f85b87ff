apiVersion: v2
name: sluice
description: A drop-in replacement for kube-proxy, as a DaemonSet of its own
type: application
# "make dist" puts the release's version in both.
version: 0.0.0-dev
appVersion: dev
keywords: [kube-proxy, networking, iptables, nftables]
