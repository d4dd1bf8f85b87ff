package main

import (
	"encoding/json"
	"errors"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/text"
)

// outputFormat is the value of the -o flag.
type outputFormat string

const (
	outputText outputFormat = "text"
	outputJSON outputFormat = "json"
)

func addOutputFlag(cmd *cobra.Command) *outputFormat {
	format := outputText
	cmd.Flags().VarP(&format, "output", "o", "Output format: text or json")
	completeWith(cmd, "output", string(outputText), string(outputJSON))
	return &format
}

// completeWith makes the shell offer fixed values for a flag.
func completeWith(cmd *cobra.Command, flag string, values ...string) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp)))
}

func (f *outputFormat) String() string { return string(*f) }

func (*outputFormat) Type() string { return "format" }

func (f *outputFormat) Set(value string) error {
	if value != string(outputText) && value != string(outputJSON) {
		return errors.New("must be text or json")
	}
	*f = outputFormat(value)
	return nil
}

// print writes value as JSON, or has asText write it for people.
func (f *outputFormat) print(cmd *cobra.Command, value any, asText func(*text.Printer)) error {
	if *f == outputJSON {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(value)
	}
	printer := text.NewPrinter(cmd.OutOrStdout())
	asText(printer)
	return printer.Err()
}
