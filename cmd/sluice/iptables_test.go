package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

func TestPlainIPTablesNamesMeanTheNodesBackend(t *testing.T) {
	node, err := lab.NewNamespace("node")
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	expect := func(name, arg, want string, env ...string) {
		t.Helper()
		cmd := installed(t, name, arg)
		cmd.Env = append(os.Environ(), env...)
		var out []byte
		err := node.Do(func() (err error) {
			out, err = cmd.CombinedOutput()
			return err
		})
		if !strings.Contains(string(out), want) {
			t.Errorf("%s %s with %q printed %q (%v), want %q", name, arg, env, out, err, want)
		}
	}

	expect("iptables", "--version", "(nf_tables)")
	_, err = node.Output(exec.Command("ip6tables-legacy", "-w", "-t", "mangle", "-N", "KUBE-IPTABLES-HINT"))
	if err != nil {
		t.Fatal(err)
	}
	expect("iptables-restore", "--version", "(legacy)")
	expect("ip6tables-save", "--table=mangle", ":KUBE-IPTABLES-HINT")
	expect("iptables", "--version", "(nf_tables)", "SLUICE_IPTABLES_BACKEND=nft")
	expect("iptables", "--version", `"iptables-nft": executable file not found`, "PATH=/absent")
}
