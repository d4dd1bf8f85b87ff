package e2e

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// Dashboards and DaemonSets that were written for the release keep working.
func TestEveryReleasedMetricAndFlagIsThere(t *testing.T) {
	backendScenario(t, lab.NFT, func(w *world) {
		released, err := lab.FindBinary("sluice-released")
		w.must(err)
		w.service("web", ready(w.a1), asNodePort)
		options := w.options()
		options.Binary = released
		w.startOn(w.a, options)
		w.settle()
		before := w.metrics()
		w.start()
		w.settle()
		after := w.metrics()
		for name, metric := range before {
			if !strings.HasPrefix(name, "sluice_") && !strings.HasPrefix(name, "kubeproxy_") {
				continue
			}
			if after[name] == nil || after[name].GetType() != metric.GetType() {
				w.Errorf("the %v %s is gone", metric.GetType(), name)
			}
		}

		for _, command := range []string{"", "status", "explain", "render", "doctor"} {
			have := w.flagsOf(w.binary, command)
			for _, flag := range w.flagsOf(released, command) {
				if !slices.Contains(have, flag) {
					w.Errorf("sluice %s has lost %s", command, flag)
				}
			}
		}
	})
}

// flagsOf returns the flags and environment variables in a command's help.
func (w *world) flagsOf(binary, command string) []string {
	w.Helper()
	help, err := exec.CommandContext(w.Context(), binary, strings.Fields(command+" --help")...).CombinedOutput()
	w.must(err)
	flags := regexp.MustCompile(`--[a-z][\w-]+|SLUICE_[A-Z_]+`).FindAllString(string(help), -1)
	if len(flags) == 0 {
		w.Fatalf("found no flag in %s", help)
	}
	return flags
}
