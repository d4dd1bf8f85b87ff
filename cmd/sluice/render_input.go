package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/internal/config"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/source/manifest"
	"github.com/sluice/sluice/pkg/proxier"
	"github.com/sluice/sluice/pkg/report"
)

// manifestInput is what render and explain -f work from in place of a daemon.
type manifestInput struct {
	paths     []string
	options   *config.Options
	ruleFlags *pflag.FlagSet
}

func addManifestFlags(cmd *cobra.Command) *manifestInput {
	in := &manifestInput{options: config.NewOptions(), ruleFlags: pflag.NewFlagSet("rules", pflag.ContinueOnError)}
	cmd.Flags().StringArrayVarP(&in.paths, "filename", "f", nil,
		"A file or folder of manifests, or - for standard input; may be repeated")
	cobra.CheckErr(cmd.MarkFlagFilename("filename", "yaml", "yml", "json"))
	in.options.AddRuleFlags(in.ruleFlags, "dataplane")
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
	for _, warning := range result.Warnings {
		warn(cmd, warning)
	}
	return settings.Proxier(), result, nil
}

func warn(cmd *cobra.Command, warning string) {
	text.NewPrinter(cmd.ErrOrStderr()).Line(text.Warn("Warning: "), text.Plain("%s", warning))
}

// warnOfAssumedNode adds and prints the warning for manifests that lack the node's Node.
func warnOfAssumedNode(cmd *cobra.Command, settings proxier.Config, r *manifest.Result) {
	warning := fmt.Sprintf("assuming the node %q (see --hostname-override); without its Node in the manifests, "+
		"its addresses, zone and pod CIDRs are unknown", settings.NodeName)
	r.Warnings = append(r.Warnings, warning)
	warn(cmd, warning)
}

// dependsOnNode reports whether the node's name or its Node could change an answer.
func dependsOnNode(e report.Explanation, settings proxier.Config, u *model.Update) bool {
	store := model.NewStore()
	store.Apply(u)
	return slices.ContainsFunc(e.Frontends, func(f report.Frontend) bool {
		if f.Service == "" {
			return f.Address.IsValid() && f.Port != 0 // It may be a NodePort on the node's address.
		}
		// A client's address may be the node's own, or in its pod CIDRs.
		return f.From.Address.IsValid() || f.Kind == report.NodePort || settings.DetectLocalMode == "NodeCIDR" ||
			store.Entry(model.ParseName(f.Service)).DependsOnNode()
	})
}

func missingObjects(r *manifest.Result, nodeName string) (warnings []string) {
	if r.Services == 0 {
		warnings = append(warnings, "the manifests hold no Service")
	} else if r.EndpointSlices == 0 {
		warnings = append(warnings, "the manifests hold no EndpointSlice, so no Service has endpoints")
	}
	if r.Nodes > 0 && r.NodeName == "" && nodeName == "" {
		warnings = append(warnings,
			fmt.Sprintf("the manifests hold %d Nodes; choose one with --hostname-override", r.Nodes))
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
