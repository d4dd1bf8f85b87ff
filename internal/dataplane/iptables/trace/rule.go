// Package trace reads rule text: it follows a packet through chains, and finds
// the frontends in the rules that an earlier proxy left.
package trace

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// rule is a parsed rule. Only the options that Service rules use are known.
type rule struct {
	tests       []func(Packet) bool
	probability float64
	hashes      []hashTest
	target      string
	endpoint    netip.AddrPort // of DNAT
	setsMark    bool           // of MARK
	needsMark   *bool
	labelled    bool // It has a connlabel match, which tests the label unless it sets it.
	sets        bool

	// Of the cluster match being read.
	nodeMask, nodes uint32
	otherNodes      bool

	// What the rule asks for, if it asks for exactly one.
	destination netip.Addr
	protocol    model.Protocol
	port        uint16
}

// Options that change neither whether a rule matches nor where the packet goes.
var (
	inertFlags  = []string{"--reap", "--rsource", "--random-fully", "--exist"}
	inertValues = []string{
		"-m", "--comment", "--mode", "--packet", "--name", "--mask", "--seconds", "--reject-with", "--nfacct-name",
	}
)

// parse fails on any option that it cannot model.
func parse(text string) (rule, error) {
	r := rule{probability: 1}
	words := iptrestore.SplitRule(text)
	for negate := false; len(words) > 0; words = words[1:] {
		switch option := words[0]; {
		case option == "!":
			negate = true
			continue
		case option == "--update", option == "--rcheck": // The client is taken to be new.
			r.test(negate, func(Packet) bool { return false })
		case (option == "--match-set" || option == "--add-set") && len(words) > 2:
			words = words[2:] // The set, and the address that is looked up in it.
			r.test(negate, func(Packet) bool { return option == "--add-set" })
		case option == "--set":
			r.sets = true
		case slices.Contains(inertFlags, option):
		case len(words) == 1:
			return r, fmt.Errorf("rule %q: %s has no value", text, option)
		default:
			words = words[1:]
			if err := r.option(option, words[0], negate); err != nil {
				return r, fmt.Errorf("rule %q: %w", text, err)
			}
		}
		negate = false
	}
	return r, nil
}

func (r *rule) test(negate bool, test func(Packet) bool) {
	r.tests = append(r.tests, func(p Packet) bool { return test(p) != negate })
}

func (r *rule) option(option, value string, negate bool) (err error) {
	switch option {
	case "-s", "-d":
		return r.address(option == "-d", value, negate)
	case "--ctorigsrc":
		if addr, err := netip.ParseAddr(value); err == nil {
			value = netip.PrefixFrom(addr, addr.BitLen()).String()
		}
		return r.address(false, value, negate)
	case "--dport", "--dports":
		return r.ports(value, negate)
	case "-p":
		protocol := model.ParseProtocol(value)
		r.protocol = protocol
		r.test(negate, func(p Packet) bool { return p.Protocol == protocol })
	case "-i":
		prefix, wild := strings.CutSuffix(value, "+")
		r.test(negate, func(p Packet) bool {
			return p.Interface == value || wild && strings.HasPrefix(p.Interface, prefix)
		})
	case "--src-type":
		r.test(negate, func(p Packet) bool { return value == "LOCAL" && p.FromNode })
	case "--dst-type":
		r.test(negate, func(p Packet) bool { return value == "LOCAL" && p.ToNode })
	case "--ctstate":
		r.test(negate, func(Packet) bool { return slices.Contains(strings.Split(value, ","), "NEW") })
	case "--mark":
		r.needsMark = new(!negate)
	case "--set-xmark":
		r.setsMark = !strings.HasSuffix(value, "/0x0")
	case "--probability":
		r.probability, err = strconv.ParseFloat(value, 64)
		if err == nil && !(r.probability >= 0 && r.probability <= 1) {
			err = fmt.Errorf("%s is no probability", value)
		}
	case "--every":
		var every uint64
		every, err = strconv.ParseUint(value, 10, 32)
		if err == nil && every == 0 {
			err = errors.New("--every 0 is no share")
		}
		r.probability = 1 / float64(every)
	case "--cluster-local-nodemask", "--cluster-total-nodes", "--cluster-hash-seed":
		return r.cluster(option, value, negate)
	case "--label":
		r.labelled = true
	case "--bytecode":
		return r.bytecode(value)
	case "--to-destination":
		r.endpoint, err = netip.ParseAddrPort(value)
	case "-j", "-g":
		r.target = value
	default:
		if !slices.Contains(inertValues, option) {
			err = fmt.Errorf("cannot model %s", option)
		}
	}
	return err
}

func (r *rule) address(destination bool, value string, negate bool) error {
	prefix, err := netip.ParsePrefix(value)
	if !destination {
		r.test(negate, func(p Packet) bool { return prefix.Contains(p.Source) })
		return err
	}
	r.test(negate, func(p Packet) bool { return prefix.Contains(p.Destination) })
	if prefix.IsSingleIP() && !negate {
		r.destination = prefix.Addr()
	}
	return err
}

func (r *rule) ports(value string, negate bool) error {
	first, last, isRange := strings.Cut(value, ":")
	if !isRange {
		last = first
	}
	low, err := strconv.ParseUint(first, 10, 16)
	if err != nil {
		return err
	}
	high, err := strconv.ParseUint(last, 10, 16)
	r.test(negate, func(p Packet) bool { return low <= uint64(p.Port) && uint64(p.Port) <= high })
	if !isRange && !negate {
		r.port = uint16(low)
	}
	return err
}

func (r *rule) matches(p Packet) bool {
	return !slices.ContainsFunc(r.tests, func(test func(Packet) bool) bool { return !test(p) })
}
