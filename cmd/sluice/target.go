package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/sluice/sluice/internal/ask/admin"
)

// bareService is a Service's name and perhaps a port, as kubectl takes them beside -n.
var bareService = regexp.MustCompile(`^(?:(?:svc|services?)/)?([a-z0-9-]*[a-z][a-z0-9-]*(?::[\w-]+)?)$`)

// inNamespace completes a target that names a Service without its namespace.
func inNamespace(target, namespace string) string {
	if m := bareService.FindStringSubmatch(target); m != nil && namespace != "" {
		return namespace + "/" + m[1]
	}
	return target
}

func checkNamespace(namespace string) error {
	if namespace != "" && len(validation.IsDNS1123Label(namespace)) > 0 {
		return fmt.Errorf("--namespace is %q, which no namespace can be called", namespace)
	}
	return nil
}

// oneTarget wants exactly one argument, in one of some forms.
func oneTarget(forms string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) != 1 {
			return errors.New("name one TARGET: " + forms)
		}
		return nil
	}
}

// completeService offers the daemon's Services, if it answers at once.
func completeService(cmd *cobra.Command, args []string, prefix string) (offers []string, _ cobra.ShellCompDirective) {
	flags := cmd.Flags()
	if len(args) > 0 || flags.Changed("filename") {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	client := admin.Client{Socket: flags.Lookup("admin-socket").Value.String()}
	namespace := flags.Lookup("namespace").Value.String()
	if namespace != "" {
		namespace += "/"
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Second)
	defer cancel()
	names, _ := client.ServiceNames(ctx) // Completion has nowhere to show an error.
	for _, name := range names {
		if strings.HasPrefix(name, namespace+prefix) {
			offers = append(offers, name[len(namespace):])
		}
	}
	return offers, cobra.ShellCompDirectiveNoFileComp
}
