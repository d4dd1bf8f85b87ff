package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sluice/sluice/test/lab"
)

// What the example manifests say.
var (
	backends      = []string{"web-1", "web-2", "web-3"}
	webClusterIP  = lab.Request{To: netip.MustParseAddrPort("10.96.0.80:80")}
	webNodePort   = lab.Request{To: netip.MustParseAddrPort("192.0.2.10:30080")}
	emptyNodePort = lab.Request{To: netip.MustParseAddrPort("192.0.2.10:30081")}
)

var steps = []struct {
	title string
	show  func(*demo, context.Context) error
}{
	{"Connections are spread over the endpoints", (*demo).spread},
	{"A NodePort without endpoints refuses at once, every time", (*demo).refuse},
	{"NodePorts are held, so no other program can take them", (*demo).hold},
	{"A pod is killed under load, and no connection fails", (*demo).kill},
	{"An endpoint change takes effect under traffic", (*demo).change},
	{"The node can say what it does, and why", (*demo).explain},
}

func connect(from *lab.Namespace, request lab.Request, times int) (tally lab.Tally) {
	for tally.Total < times && tally.Outcomes[lab.Lost] == 0 {
		tally.Add(from.Ask(request))
	}
	return tally
}

// showSpread fails unless exactly the wanted backends serve a run of connections.
func showSpread(from *lab.Namespace, request lab.Request, want []string) error {
	tally := connect(from, request, 300)
	if err := tally.Only(lab.Served); err != nil {
		return err
	}
	fmt.Printf("   %d connections from %s (%s) to %s; the backends see %s\n",
		tally.Total, from.Name, from.IPs[lab.IPv4], request.To, tally.First[lab.Served].Source)
	for _, name := range backends {
		fmt.Printf("     %s %3d %s\n", name, tally.Backends[name], strings.Repeat("#", tally.Backends[name]/4))
	}
	if got := slices.Sorted(maps.Keys(tally.Backends)); !slices.Equal(got, want) {
		return fmt.Errorf("%v served, want %v", got, want)
	}
	return nil
}

func (d *demo) spread(context.Context) error {
	return errors.Join(showSpread(d.client, webClusterIP, backends), showSpread(d.outside, webNodePort, backends))
}

func (d *demo) refuse(context.Context) error {
	start := time.Now()
	tally := connect(d.outside, emptyNodePort, 1000)
	fmt.Printf("   %d connections from outside to %s: %d refused, in %v altogether\n",
		tally.Total, emptyNodePort.To, tally.Outcomes[lab.Refused], time.Since(start).Round(time.Millisecond))
	return tally.Only(lab.Refused)
}

func (d *demo) hold(context.Context) error {
	err := cmp.Or(d.node.TryBind("tcp4", int32(webNodePort.To.Port())), errors.New("the NodePort was free"))
	if !errors.Is(err, syscall.EADDRINUSE) {
		return err
	}
	fmt.Println("   another program on the node:", err)
	return nil
}

func (d *demo) kill(ctx context.Context) error {
	request := webClusterIP
	request.Patient, request.Timeout = true, patience
	var streams []*lab.Traffic
	for range 4 {
		streams = append(streams, d.client.Traffic(request, 10*time.Millisecond))
		defer streams[len(streams)-1].Stop()
	}
	showsEjection := func(want bool) (out string, err error) {
		err = lab.Eventually(ctx, patience, func() error {
			out, _ = d.node.Run(d.proxy.Options.Binary, "status") // Its exit status follows the node's health.
			if strings.Contains(out, d.victim.IPs[lab.IPv4].String()) != want {
				return fmt.Errorf("sluice status says:\n%s", out)
			}
			return nil
		})
		return out, err
	}
	fmt.Printf("   %s now refuses every connect, as a killed process does; web.yaml still calls it ready\n",
		d.victim.Name)
	if err := d.victim.Filter(lab.Refusal); err != nil {
		return err
	}
	status, err := showsEjection(true)
	if err != nil {
		return err
	}
	for line := range strings.Lines(status) {
		if strings.Contains(line, "Ejected") {
			fmt.Print("   $ sluice status | grep Ejected\n   ", line)
		}
	}
	if err := d.victim.Filter(); err != nil {
		return err
	}
	if _, err := showsEjection(false); err != nil {
		return err
	}
	total := 0
	for _, stream := range streams {
		tally := stream.Stop()
		total, err = total+tally.Total, cmp.Or(err, tally.Only(lab.Served))
	}
	if err == nil {
		fmt.Printf("   it answers again, and is back in use; of %d connections meanwhile, none failed\n", total)
	}
	return err
}

func (d *demo) change(ctx context.Context) error {
	traffic := d.client.Traffic(webClusterIP, time.Millisecond)
	defer traffic.Stop()
	fmt.Printf("   web.yaml now says that %s is not ready\n", backends[0])
	if err := d.edit("web.yaml", "ready: true", "ready: false"); err != nil {
		return err
	}
	err := lab.Eventually(ctx, patience, func() error {
		if connect(d.client, webClusterIP, 60).Backends[backends[0]] > 0 {
			return fmt.Errorf("%s still serves", backends[0])
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := showSpread(d.client, webClusterIP, backends[1:]); err != nil {
		return err
	}
	tally := traffic.Stop()
	fmt.Printf("   of %d more connections made during the change, %d failed\n", tally.Total,
		tally.Total-tally.Outcomes[lab.Served])
	return tally.Only(lab.Served)
}

// edit replaces the first occurrence of a text in a manifest. It renames a new
// file into place, since a half-written one would count as a change too.
func (d *demo) edit(name, from, to string) error {
	path, draft := filepath.Join(d.manifests, name), filepath.Join(d.node.Dir, name)
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := os.WriteFile(draft, bytes.Replace(data, []byte(from), []byte(to), 1), 0o600); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

func (d *demo) explain(context.Context) error {
	args := []string{"explain", webClusterIP.To.String(), "--from", d.client.IPs[lab.IPv4].String()}
	fmt.Println("   $ sluice", strings.Join(args, " "))
	out, err := d.node.Run(d.proxy.Options.Binary, args...)
	for line := range strings.Lines(out) {
		fmt.Print("   ", line)
	}
	return err
}
