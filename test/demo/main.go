// Command demo runs Sluice on the example manifests, in throw-away namespaces,
// and shows what becomes of real connections. It exits 1 if that is not what it
// should be.
//
//	demo SLUICE EXAMPLES
package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/sluice/sluice/test/lab"
)

const patience = time.Minute

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: demo SLUICE EXAMPLES")
		os.Exit(2)
	}
	lab.Enter()
	if err := run(os.Args[1], os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, "\nThe demo failed:", err)
		os.Exit(1)
	}
	fmt.Println("\nAll as it should be. The namespaces are gone, and this machine's network was never touched.")
}

// demo is one node with three backends, a client pod and a client outside.
type demo struct {
	node            *lab.Node
	client, outside *lab.Namespace
	victim          *lab.Pod // the last backend
	proxy           *lab.Proxy
	// manifests is a copy of the examples, which the demo edits.
	manifests string
}

func run(binary, examples string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	cluster, err := lab.NewCluster("demo")
	if err != nil {
		return err
	}
	defer cluster.Close()
	d := &demo{node: cluster.Nodes[0], outside: cluster.Outside}
	if err := d.addPods(); err != nil {
		return err
	}
	if err := d.startSluice(ctx, binary, examples); err != nil {
		return err
	}
	for i, step := range steps {
		fmt.Printf("\n%d. %s\n", i+1, step.title)
		if err := cmp.Or(step.show(d, ctx), context.Cause(ctx)); err != nil {
			return fmt.Errorf("%w\n\nSluice logged:\n%s", err, d.proxy.LogTail(20))
		}
	}
	return d.proxy.Stop()
}

func (d *demo) addPods() error {
	for _, name := range backends {
		pod, _, err := d.node.AddServer(name)
		if err != nil {
			return err
		}
		d.victim = pod
	}
	pod, err := d.node.AddPod("client")
	if err != nil {
		return err
	}
	d.client = pod.Namespace
	return nil
}

func (d *demo) startSluice(ctx context.Context, binary, examples string) (err error) {
	d.manifests = filepath.Join(d.node.Dir, "examples")
	if err := os.CopyFS(d.manifests, os.DirFS(examples)); err != nil {
		return err
	}
	fmt.Printf("A node, four pods and an outside client, each in a network namespace. On the node:\n"+
		"   $ sluice --manifests=%s --hostname-override=%s --cluster-cidr=%s\n", examples, d.node.Name, lab.ClusterCIDR)
	d.proxy, err = d.node.StartProxy(lab.ProxyOptions{Binary: binary, Flags: []string{"--manifests=" + d.manifests}})
	if err != nil {
		return err
	}
	return d.proxy.WaitReady(ctx, patience)
}
