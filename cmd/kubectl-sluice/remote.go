package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/sluice/sluice/internal/ask/fleet"
)

// remote is a command of sluice that the plugin runs on one node.
type remote struct {
	use, short, example string
	// targets is set if it takes Services, and fromClient if it takes --from IP.
	targets, fromClient bool
	// narrows is set if --namespace hides other namespaces, so that it must be meant.
	narrows bool
	// visits is set if it can run beside any proxy, in a pod of its own.
	visits bool
	// everywhere, if set, asks all nodes when none is named.
	everywhere func(*remoteRun, *cobra.Command, []string) error
}

var remoteCommands = []remote{
	{
		use: "status", short: "Show the state of one node's daemon",
		example: "  kubectl sluice status --node worker-1\n  kubectl sluice status --from pod/client -o json",
	},
	{
		use: "explain TARGET", short: "Tell where a connection goes on one node, and why", targets: true,
		fromClient: true,
		example: "  kubectl sluice explain svc/web --from pod/client -n shop\n" +
			"  kubectl sluice explain 30080 --node worker-1 --from 203.0.113.9 --probe",
	},
	{
		use: "trace TARGET", short: "Follow a client's connections, and tell where they end", targets: true,
		fromClient: true,
		example: "  kubectl sluice trace svc/web --from pod/client -n shop\n" +
			"  kubectl sluice trace 30080 --node worker-1 --from 203.0.113.9 --duration 1m",
	},
	{
		use: "top [SERVICE]", short: "Rank Services by their traffic, on all nodes or one", targets: true,
		narrows: true, everywhere: (*remoteRun).topOfAll,
		example: "  kubectl sluice top\n  kubectl sluice top --node worker-1\n" +
			"  kubectl sluice top svc/web --from pod/client",
	},
	{
		use: "doctor [CHECK...]", short: "Check all nodes, or one, for faults that break Services", visits: true,
		everywhere: (*remoteRun).doctorOfAll,
		example: "  kubectl sluice doctor\n  kubectl sluice doctor --node worker-1\n" +
			"  kubectl sluice doctor --node worker-2 --image registry.example/sluice:v1",
	},
	{
		use: "compare", short: "Compare kube-proxy's rules on one node with Sluice's plan", visits: true,
		example: "  kubectl sluice compare --node worker-2 --image registry.example/sluice:v1",
	},
}

const remoteHelp = `%s.

This runs "sluice %s" on the node that --node names, or on that of the pod
that --from names. Other flags, such as -o json, go to that command, and so does
all that follows "--": "-- --help" lists them.%s

Exit status: that of "sluice %[2]s", or
  2  bad command line
  3  the node's proxy cannot be reached`

// remoteRun is one run of a remote command.
type remoteRun struct {
	remote
	*cluster
	node, from, image string
}

func (r remote) command(c *cluster) *cobra.Command {
	run := &remoteRun{remote: r, cluster: c}
	cmd := &cobra.Command{
		Use: r.use, Short: r.short, Example: r.example, Args: cobra.ArbitraryArgs, RunE: run.run,
		DisableFlagParsing: true, // The node's sluice may have flags that this plugin has never heard of.
	}
	everywhere := ""
	if r.everywhere != nil {
		everywhere = "\n\nWithout --node or --from it asks all nodes, and merges their answers."
		c.addFleetFlags(cmd)
	}
	cmd.Long = fmt.Sprintf(remoteHelp, r.short, cmd.Name(), everywhere)
	from := "Ask the node of this pod, given as pod/NAME"
	if r.fromClient {
		from = "The client: pod/NAME, whose node is asked, or with --node an IP address"
	}
	cmd.Flags().StringVar(&run.node, "node", "", "The node to ask")
	cmd.Flags().StringVar(&run.from, "from", "", from)
	if r.visits {
		cmd.Flags().StringVar(&run.image, "image", "",
			"Sluice's image, to run in a short-lived privileged pod on a node that has kube-proxy")
	}
	return cmd
}

func (r *remoteRun) run(cmd *cobra.Command, given []string) error {
	flags := cmd.Flags()
	flags.AddFlagSet(cmd.InheritedFlags())
	ours, theirs := splitArgs(flags, given)
	if err := flags.Parse(ours); err != nil {
		return err
	}
	if help, _ := flags.GetBool("help"); help {
		return cmd.Help()
	}
	if err := r.checkPlace(); err != nil {
		return err
	}
	client, err := r.connect()
	if err != nil {
		return err
	}
	ctx := cmd.Context()
	theirs, err = r.resolve(ctx, client, theirs)
	if err != nil {
		return err
	}
	args := append([]string{cmd.Name()}, theirs...)
	if r.node == "" {
		return r.everywhere(r, cmd, args)
	}
	if r.image != "" {
		return client.Visit(ctx, r.node, r.image, func(pod fleet.Pod) error { return r.exec(cmd, pod, args) })
	}
	pod, err := client.SluiceOn(ctx, r.node)
	if err != nil {
		return err
	}
	return r.exec(cmd, pod, args)
}

func cutPod(from string) (name string, found bool) { return cutKind(from, "pod", "pods", "po") }

func (r *remoteRun) checkPlace() error {
	name, isPod := cutPod(r.from)
	_, notAddress := netip.ParseAddr(r.from)
	switch {
	case isPod && name == "", r.from != "" && !isPod && (!r.fromClient || notAddress != nil):
		return fmt.Errorf("--from is %q: write pod/NAME", r.from)
	case isPod && r.node != "":
		return errors.New("--from pod/NAME chooses the node, so leave out --node")
	case r.options.NodeSelector != "" && r.node+r.from != "":
		return errors.New("--selector is for many nodes, so leave out --node and --from")
	case !isPod && r.node == "" && r.everywhere == nil:
		return errors.New("say which node to ask, with --node NAME or --from pod/NAME")
	}
	return nil
}

// resolve finds the node of --from, and gives sluice the namespace and the client.
func (r *remoteRun) resolve(ctx context.Context, client *fleet.Client, args []string) ([]string, error) {
	namespace, err := r.namespace()
	if err != nil {
		return nil, err
	}
	switch {
	case r.narrows && !r.connection.Changed(clientcmd.FlagNamespace):
		args = append(args, "--default-namespace="+namespace)
	case r.targets:
		args = append(args, "--namespace="+namespace)
	}
	from := r.from
	if name, isPod := cutPod(r.from); isPod {
		var addresses []netip.Addr
		r.node, addresses, err = client.Locate(ctx, namespace, name)
		if err != nil {
			return nil, err
		}
		from = clientAddress(addresses, args)
		if from == "" && r.fromClient {
			return nil, fmt.Errorf("pod %s/%s has no address yet", namespace, name)
		}
	}
	if r.fromClient && from != "" {
		args = append(args, "--from="+from)
	}
	return args, nil
}

// clientAddress returns the pod's address in the family of a target that is an
// address, and otherwise its primary one.
func clientAddress(addresses []netip.Addr, args []string) string {
	for _, arg := range args {
		text, _, _ := strings.Cut(arg, "/")
		target, err := netip.ParseAddr(text)
		if withPort, portErr := netip.ParseAddrPort(text); portErr == nil {
			target, err = withPort.Addr(), nil
		}
		i := slices.IndexFunc(addresses, func(a netip.Addr) bool { return a.Is6() == target.Is6() })
		if err == nil && i >= 0 {
			return addresses[i].String()
		}
	}
	if len(addresses) == 0 {
		return ""
	}
	return addresses[0].String()
}

// splitArgs separates the flags that are in the set, with their values, from all
// other arguments.
func splitArgs(flags *pflag.FlagSet, args []string) (ours, theirs []string) {
	for len(args) > 0 {
		arg := args[0]
		args = args[1:]
		var flag *pflag.Flag
		var hasValue bool
		switch {
		case arg == "--":
			return ours, append(theirs, args...)
		case strings.HasPrefix(arg, "--"):
			var name string
			name, _, hasValue = strings.Cut(arg[2:], "=")
			flag = flags.Lookup(name)
		case len(arg) > 1 && arg[0] == '-':
			flag, hasValue = flags.ShorthandLookup(arg[1:2]), len(arg) > 2
		}
		if flag == nil {
			theirs = append(theirs, arg)
			continue
		}
		ours = append(ours, arg)
		if !hasValue && flag.NoOptDefVal == "" && len(args) > 0 {
			ours, args = append(ours, args[0]), args[1:]
		}
	}
	return ours, theirs
}
