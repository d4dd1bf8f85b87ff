package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sluice/sluice/internal/config"
	"github.com/sluice/sluice/internal/source/manifest"
	"github.com/sluice/sluice/internal/text"
	"github.com/sluice/sluice/pkg/proxier"
)

// manifestInput is what render and explain -f work from in place of a daemon.
type manifestInput struct {
	paths     []string
	options   *config.Options
	ruleFlags *pflag.FlagSet
}

func addManifestFlags(cmd *cobra.Command) *manifestInput {
	in := &manifestInput{options: config.NewOptions(), ruleFlags: pflag.NewFlagSet("rules", pflag.ContinueOnError)}
	cmd.Flags().StringArrayVarP(&in.paths, "filename", "f", nil, "A file or folder of manifests, or - for standard input; may be repeated")
	cobra.CheckErr(cmd.MarkFlagFilename("filename", "yaml", "yml", "json"))
	in.options.AddRuleFlags(in.ruleFlags)
	cmd.Flags().AddFlagSet(in.ruleFlags)
	return in
}

// load reads the settings and the manifests, and prints their warnings.
func (in *manifestInput) load(cmd *cobra.Command) (proxier.Config, *manifest.Result, error) {
	settings, err := in.options.Load()
	if err != nil {
		return proxier.Config{}, nil, err
	}
	// This machine's host name says nothing about the cluster in the files.
	nodeName := ""
	if settings.Config.HostnameOverride != "" {
		nodeName = settings.NodeName
	}
	result, err := manifest.Read(in.paths, cmd.InOrStdin(), nodeName)
	if err != nil {
		return proxier.Config{}, nil, err
	}
	if result.Services+result.EndpointSlices+result.Nodes+len(result.Warnings) == 0 {
		// Most likely the command in front of the pipe failed.
		return proxier.Config{}, nil, errors.New("the manifests hold no Service, EndpointSlice or Node")
	}
	if result.NodeName != "" {
		settings.NodeName = result.NodeName
	}
	result.Warnings = slices.Concat(settings.Warnings, result.Warnings, missingObjects(result, nodeName))
	stderr := text.NewPrinter(cmd.ErrOrStderr())
	for _, warning := range result.Warnings {
		stderr.Line(text.Warn("Warning: "), text.Plain("%s", warning))
	}
	return settings.Proxier(), result, nil
}

func missingObjects(r *manifest.Result, nodeName string) (warnings []string) {
	if r.Services == 0 {
		warnings = append(warnings, "the manifests hold no Service")
	} else if r.EndpointSlices == 0 {
		warnings = append(warnings, "the manifests hold no EndpointSlice, so no Service has endpoints")
	}
	if r.Nodes > 0 && r.NodeName == "" && nodeName == "" {
		warnings = append(warnings, fmt.Sprintf("the manifests hold %d Nodes; choose one with --hostname-override", r.Nodes))
	} else if r.Nodes > 0 && r.NodeName == "" {
		warnings = append(warnings, fmt.Sprintf("no Node in the manifests is called %q", nodeName))
	}
	return warnings
}

// unusedRuleFlag returns an error if a flag is set that counts only beside -f.
func (in *manifestInput) unusedRuleFlag() (err error) {
	in.ruleFlags.VisitAll(func(f *pflag.Flag) {
		if f.Changed {
			err = fmt.Errorf("--%s needs -f: the daemon answers by its own settings", f.Name)
		}
	})
	return err
}
