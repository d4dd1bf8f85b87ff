// Package iptrestore keeps a set of iptables chains in the kernel: chains go
// in, and the kernel converges. It knows nothing of Kubernetes.
//
// A [Writer] owns the chains that its [Config] names, and the jumps into them
// from built-in chains. It touches nothing else, never flushes a table, and
// leaves its rules behind when the process ends. It adopts what is already in
// the kernel, and writes only the chains that differ, through
// iptables-restore --noflush.
//
// # Rules
//
// A rule is the text after "-A CHAIN ". Write it as iptables-save prints it
// ("-p tcp -m tcp --dport 80", "-s 10.0.0.1/32"), because the Writer compares
// text. Another spelling works, but costs a rewrite at each start.
//
// # Order
//
// Tables commit separately, so a write adds to filter first, then changes the
// other tables, and removes from filter last. A packet that loses its DNAT rule
// therefore meets its REJECT rule, and never neither. Within a table, a chain
// is written before the chains that jump to it, and one that POSTROUTING jumps
// to before the others that are in use.
//
// # Backends
//
// On nft, iptables-restore takes time quadratic in the chains that it names, and
// a commit that adds a rule revalidates the whole table. So large writes go in
// chunks, and a write that only removes rules deletes them one by one, which
// skips the revalidation. On legacy every write copies the whole table under
// the xtables lock, so all changes go in one restore; see [Lock].
//
// # Driving a Writer
//
// [Writer.Converge] is enough for a program that changes rules now and then.
// One with a loop of its own calls [Writer.Apply] after each change,
// [Writer.Collect] from [Writer.GarbageAt] on, and [Writer.Watch] about once a
// second. [Writer.Lock] and [Writer.Unlock] around a write say what it cost, so
// that the program can rest in proportion.
package iptrestore
