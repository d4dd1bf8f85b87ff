package ruleset

import (
	"fmt"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// NominalTimeout returns the time-out with which to create an entry that is to
// last for that long. Renewing an entry changes only the time that it has left,
// and the kernel does not load one that has more left than its time-out. So all
// are created with the longest that the API allows.
func NominalTimeout(timeout time.Duration) time.Duration { return max(timeout, 24*time.Hour) }

// Remember adds an entry to a set, or renews it. It ends the rule if the set is full.
func Remember(set *Set, key Tuple, timeout time.Duration) Rule {
	return Join(dynamic("add", unix.NFT_DYNSET_OP_ADD, set, key, NominalTimeout(timeout)), renew(set, key, timeout))
}

// Forget has an entry expire in a moment, and ends the rule if there is none. A
// rule that deletes entries leaks them on kernels from before October 2023.
func Forget(set *Set, key Tuple) Rule {
	const moment = 20 * time.Millisecond // Less than a tick of the kernel's clock would mean no time-out.
	return Join(In(key, Is, set), renew(set, key, moment))
}

func renew(set *Set, key Tuple, timeout time.Duration) Rule {
	return dynamic("update", unix.NFT_DYNSET_OP_UPDATE, set, key, timeout)
}

func dynamic(verb string, operation uint32, set *Set, key Tuple, timeout time.Duration) Rule {
	duration := timeout.String()
	if timeout >= time.Second {
		duration = fmt.Sprint(int64(timeout/time.Second), "s")
	}
	return Rule{
		fmt.Sprintf("%s @%s { %s timeout %s }", verb, set.Name, key, duration),
		append(key.load(), &expr.Dynset{Operation: operation, SetName: set.Name, SrcRegKey: first, Timeout: timeout}),
	}
}
