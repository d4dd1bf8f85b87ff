package main

import (
	"context"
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

// completeService offers the daemon's Services, if it answers at once.
func completeService(cmd *cobra.Command, client *admin.Client, namespace string, args []string,
	prefix string) (offers []cobra.Completion, _ cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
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
