package trace

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/bpf"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
)

// hashTest is a match that passes a part of all clients, by their addresses.
type hashTest struct {
	part   float64
	passes func(client netip.Addr) bool
}

// share returns how much of the traffic gets past a rule's dice, hashes and test of the label.
func (w *walker) share(r rule) float64 {
	p, share := w.packet, r.probability
	for _, h := range r.hashes {
		if !p.OneClient {
			share *= h.part
		} else if !h.passes(p.Source) {
			share = 0
		}
	}
	if r.labelled && r.sets {
		w.won = share
	} else if r.labelled {
		share, w.won = share*w.won, 0
	}
	return share
}

// cluster takes the options of a cluster match, in the order in which iptables prints them.
func (r *rule) cluster(option, value string, negate bool) error {
	number, err := strconv.ParseUint(value, 0, 32)
	switch mask, nodes := r.nodeMask, r.nodes; {
	case err != nil:
		return err
	case option == "--cluster-local-nodemask":
		r.nodeMask, r.otherNodes = uint32(number), negate
	case option == "--cluster-total-nodes":
		r.nodes = uint32(number)
	case nodes == 0 || nodes > 32 || uint64(mask)>>nodes != 0:
		return errors.New("a cluster match has a wrong number of nodes")
	default:
		if r.otherNodes {
			mask ^= 1<<nodes - 1
		}
		r.hashes = append(r.hashes,
			hashTest{float64(bits.OnesCount32(mask)) / float64(nodes), func(client netip.Addr) bool {
				return mask>>ruleset.HashOf(client, uint32(number), nodes, 0)&1 != 0
			}})
	}
	return nil
}

// bytecode takes a bpf match. One that compares with no limit is the test for a
// hairpin. That stands beside --ctstate DNAT, which no untranslated packet has.
func (r *rule) bytecode(value string) error {
	var program []bpf.Instruction
	for _, text := range strings.Split(value, ",")[1:] {
		var raw bpf.RawInstruction
		if _, err := fmt.Sscan(text, &raw.Op, &raw.Jt, &raw.Jf, &raw.K); err != nil {
			return err
		}
		program = append(program, raw.Disassemble())
	}
	for _, instruction := range program {
		jump, ok := instruction.(bpf.JumpIf)
		if !ok {
			continue
		}
		vm, err := bpf.NewVM(program)
		if err != nil {
			return err
		}
		r.hashes = append(r.hashes, hashTest{float64(jump.Val) / math.MaxUint32, func(client netip.Addr) bool {
			source := 12 // in the IP header
			if client.Is6() {
				source = 8
			}
			verdict, err := vm.Run(slices.Concat(make([]byte, source), client.AsSlice()))
			return err == nil && verdict != 0
		}})
	}
	return nil
}
