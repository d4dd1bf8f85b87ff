package iptrestore_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/sluice/sluice/pkg/iptrestore"
)

// A CNI plugin forwards a host port to a pod. The example needs CAP_NET_ADMIN;
// "go test" runs it in a network namespace of its own.
func Example() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	check := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}

	kernel, err := iptrestore.Open(ctx, iptrestore.NFT, iptrestore.IPv4)
	check(err)
	writer, err := iptrestore.NewWriter(kernel, iptrestore.Config{
		Owned: map[string][]string{"nat": {"CNI-PORTS", "CNI-POD-*"}},
		Jumps: []iptrestore.Jump{{From: iptrestore.Chain{Table: "nat", Name: "PREROUTING"}, Rule: "-j CNI-PORTS"}},
	})
	check(err)

	ports := iptrestore.Chain{Table: "nat", Name: "CNI-PORTS"}
	pod := iptrestore.Chain{Table: "nat", Name: "CNI-POD-WEB"}
	check(writer.Set(ports, []string{"-p tcp -m tcp --dport 8080 -j CNI-POD-WEB"}))
	check(writer.Set(pod, []string{"-p tcp -j DNAT --to-destination 10.244.0.7:80"}))
	check(writer.Converge(ctx))

	rules, err := kernel.Rules(ctx, "nat", "PREROUTING", pod.Name)
	check(err)
	fmt.Println(rules["PREROUTING"], rules[pod.Name])

	// The pod has gone.
	check(writer.Set(ports, nil))
	writer.Delete(pod)
	check(writer.Converge(ctx))

	rules, err = kernel.Rules(ctx, "nat", ports.Name, pod.Name)
	check(err)
	fmt.Println(rules)
	// Output:
	// [-j CNI-PORTS] [-p tcp -j DNAT --to-destination 10.244.0.7:80]
	// map[CNI-PORTS:[]]
}
