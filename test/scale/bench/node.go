package bench

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/vishvananda/netlink"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/probe"
)

// node is a fresh node with a client pod. A second pod stands in for all
// endpoints, and also takes what is sent to a ClusterIP that has no rule, so
// that a probe never has to wait to learn that.
type node struct {
	*lab.Node
	cluster *lab.Cluster
	client  *lab.Pod
	server  *probe.Server
}

func newNode() (*node, error) {
	cluster, err := lab.NewCluster(dataset.LocalNode)
	if err != nil {
		return nil, err
	}
	n := &node{Node: cluster.Nodes[0], cluster: cluster}
	if err := n.setUp(); err != nil {
		n.close()
		return nil, fmt.Errorf("set up the node: %w", err)
	}
	return n, nil
}

func (n *node) setUp() (err error) {
	n.client, err = n.AddPod("client")
	if err != nil {
		return err
	}
	far, err := n.AddPod("endpoints")
	if err != nil {
		return err
	}
	// The pods' traffic is routed, so br_netfilter would only add a constant to every connect.
	if err := n.Sysctl("net/bridge/bridge-nf-call-iptables=0"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return errors.Join(
		far.Attract(dataset.PodRange),
		far.Attract(dataset.ServiceRange),
		far.Do(func() (err error) {
			n.server, err = probe.Listen(dataset.Port)
			return err
		}),
		n.flushConntrack(), // This loads the module that has the settings below.
		n.Sysctl(
			"net/netfilter/nf_conntrack_tcp_timeout_close=1", // Probes leave the table at once.
			"net/netfilter/nf_conntrack_udp_timeout=3600",    // The flows that fill it stay.
			"net/ipv4/icmp_ratemask=0",                       // A sweep of empty Services sees every rejection.
		),
	)
}

func (n *node) flushConntrack() error {
	return n.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) })
}

// apiBytes is the traffic on the node's link to the API server, both ways.
func (n *node) apiBytes() (uint64, error) {
	link, err := n.Netlink.LinkByName("api0")
	if err != nil {
		return 0, err
	}
	return link.Attrs().Statistics.RxBytes + link.Attrs().Statistics.TxBytes, nil
}

func (n *node) close() {
	if n.server != nil {
		_ = n.server.Close() // Nothing is buffered.
	}
	n.cluster.Close()
}

// killWithChildren leaves no restore running into the next proxy's turn.
func killWithChildren(p *lab.Proxy) {
	_ = syscall.Kill(-p.PID(), syscall.SIGKILL) // Its process group may be empty by now.
	p.Kill()
}
