package rules

import (
	"net/netip"

	"golang.org/x/net/bpf"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// A hairpin is a connection for which a pod was chosen as its own endpoint. It
// must be masqueraded, or the pod would answer itself and the reply would never
// be translated back. After DNAT such a packet has equal source and destination,
// which a BPF program can see: so one rule serves every endpoint.

// HairpinMatch returns the matches for a hairpin's packets after DNAT.
func HairpinMatch(family ipfamily.Family) string {
	const word = 4
	source, size := uint32(12), uint32(4) // in the IP header; the destination follows
	if family == ipfamily.IPv6 {
		source, size = 8, 16
	}
	var program []bpf.Instruction
	for at := uint32(0); at < size; at += word {
		wordsLeft := uint8((size-at)/word - 1)
		program = append(program,
			bpf.LoadAbsolute{Off: source + at, Size: word},
			bpf.TAX{},
			bpf.LoadAbsolute{Off: source + size + at, Size: word},
			bpf.JumpIfX{Cond: bpf.JumpEqual, SkipFalse: 4*wordsLeft + 1}) // To the last instruction.
	}
	return "-m conntrack --ctstate DNAT " + bpfMatch(append(program, bpf.RetConstant{Val: 1}, bpf.RetConstant{Val: 0}))
}

// markHairpin returns the rules for nat POSTROUTING.
func markHairpin(o Options) []string {
	if o.Lacks.BPF {
		return nil
	}
	// What the node sends to itself gets its reply anyway, and is often another program's redirect.
	return []string{"! -o lo " + HairpinMatch(o.Family) + "-j " + markMasq}
}

// endpointChain is for a kernel without the bpf match. As in kube-proxy, every
// endpoint then has a chain that looks at the source before it translates.
func (p picker) endpointChain(e netip.AddrPort) string {
	name := hairpinPrefix + p.endpointHash(e)[1:]
	p.chains[name] = []string{"-s " + host(e.Addr()) + " -j " + markMasq, p.dnat("", e)}
	return name
}
