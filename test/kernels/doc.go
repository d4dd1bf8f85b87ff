// Package kernels has a compact set of packet scenarios for the kernels that
// real nodes run. "make test-kernels" runs them in qemu guests, each with the
// iptables and nft of its own Debian release.
//
// A guest is over ten times slower than the machine. So the scenarios of one
// data plane share a cluster and a proxy, read manifests in place of an API
// server, and judge behaviour, never time.
package kernels
