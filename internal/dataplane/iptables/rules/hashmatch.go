package rules

import (
	"fmt"
	"math"
	"strconv"

	"golang.org/x/net/bpf"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// Two matches can hash a client's address. The cluster match takes 48 bytes, but of
// an IPv6 address it reads only the first 32 bits. A bpf match takes about 6 kB.
// HMARK is of no use, as it overwrites other programs' marks.

// seedsPerDraw is more than the number of cluster matches in a rule.
const seedsPerDraw = 16

func (o Options) hasClusterMatch() bool { return o.Family != ipfamily.IPv6 && !o.Lacks.Cluster }

// hashes reports whether a scheduler is the source hash, and the kernel has a match for it.
func (o Options) hashes(scheduler model.Scheduler) bool {
	return scheduler == model.SourceHash && (o.hasClusterMatch() || !o.Lacks.BPF)
}

// hashMatch returns the matches that pass about a part of all clients, and the exact
// part. With one seed, a small change of the part makes a difference to few clients.
func (o Options) hashMatch(seed uint32, part float64) (matches string, exact float64) {
	if !o.hasClusterMatch() {
		return bpfMatch(hashProgram(o.Family, seed, uint32(part*math.MaxUint32))), part
	}
	// One match is too coarse for most parts, which are then a product.
	const small, large, tolerance = 1. / 32, 0.7, 1.016
	exact = 1
	and := func(f fraction, seed uint32) {
		matches, exact, part = matches+f.match(seed), exact*f.value(), part/f.value()
	}
	for ; part*tolerance < small; seed++ {
		and(fraction{n: 1, of: 32}, seed)
	}
	// Many endpoints of a large Service have a large rest. The trim alone follows it in finer steps.
	if first := atLeast(part/tolerance, false); first.n > 0 && (exact == 1 || part < large) {
		and(first, seed)
	}
	if trim := atLeast(part/tolerance, true); trim.n > 0 && part*tolerance < 1 {
		and(trim, seed+seedsPerDraw/2)
	}
	return matches, exact
}

// fraction is what one cluster match can pass: the first n of some hash values, or all but those.
type fraction struct {
	n, of  int
	others bool
}

func (f fraction) value() float64 {
	if f.others {
		return float64(f.of-f.n) / float64(f.of)
	}
	return float64(f.n) / float64(f.of)
}

// atLeast returns the smallest fraction that is not below part, or the zero one if there is none.
func atLeast(part float64, others bool) (best fraction) {
	// iptables takes neither more nodes than 32, nor a mask above that number.
	const maxN, maxOf = 5, 32
	for n := 1; n <= maxN; n++ {
		of := min(int(float64(n)/part), maxOf)
		if others {
			of = int(math.Ceil(float64(n) / max(1-part, 1e-3)))
		}
		if f := (fraction{n, of, others}); n < of && of <= maxOf && (best.n == 0 || f.value() < best.value()) {
			best = f
		}
	}
	return best
}

func (f fraction) match(seed uint32) string {
	const format = "-m cluster %s--cluster-local-nodemask 0x%08x --cluster-total-nodes %d --cluster-hash-seed 0x%08x "
	not := ""
	if f.others {
		not = "! "
	}
	return fmt.Sprintf(format, not, 1<<f.n-1, f.of, seed)
}

// hashProgram passes the clients whose hash is at most limit, which its only jump compares with.
func hashProgram(family ipfamily.Family, seed, limit uint32) []bpf.Instruction {
	const word = 4
	source, size := uint32(12), uint32(4) // in the IP header
	if family == ipfamily.IPv6 {
		source, size = 8, 16
	}
	times := func(odd uint32) bpf.Instruction { return bpf.ALUOpConstant{Op: bpf.ALUOpMul, Val: odd} }
	program := []bpf.Instruction{bpf.LoadAbsolute{Off: source, Size: word}}
	for at := uint32(word); at < size; at += word {
		program = append(program,
			times(0x9e3779b1), bpf.TAX{}, bpf.LoadAbsolute{Off: source + at, Size: word}, bpf.ALUOpX{Op: bpf.ALUOpAdd})
	}
	program = append(program, bpf.ALUOpConstant{Op: bpf.ALUOpXor, Val: seed}, times(0x9e3779b1))
	// A product's low bits depend on few others, so the high bits are folded into them.
	for _, odd := range []uint32{0x85ebca6b, 0xc2b2ae35} {
		program = append(program,
			bpf.TAX{}, bpf.ALUOpConstant{Op: bpf.ALUOpShiftRight, Val: 15}, bpf.ALUOpX{Op: bpf.ALUOpXor}, times(odd))
	}
	return append(program,
		bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: limit, SkipTrue: 1}, bpf.RetConstant{Val: 1},
		bpf.RetConstant{Val: 0})
}

// bpfMatch returns the match that runs a program on a packet, from its IP header on.
func bpfMatch(program []bpf.Instruction) string {
	raw, _ := bpf.Assemble(program) // This package has only valid ones.
	code := strconv.AppendInt([]byte(`-m bpf --bytecode "`), int64(len(raw)), 10)
	for _, i := range raw {
		for field, value := range [...]uint32{uint32(i.Op), uint32(i.Jt), uint32(i.Jf), i.K} {
			code = strconv.AppendUint(append(code, ",   "[field]), uint64(value), 10)
		}
	}
	return string(code) + `" `
}
