package cli

import (
	"encoding/json"
	"errors"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/text"
)

// Format is the value of the -o flag.
type Format string

// The output formats.
const (
	Text Format = "text"
	JSON Format = "json"
)

// AddOutputFlag gives cmd the flag -o.
func AddOutputFlag(cmd *cobra.Command) *Format {
	format := Text
	cmd.Flags().VarP(&format, "output", "o", "Output format: text or json")
	CompleteWith(cmd, "output", string(Text), string(JSON))
	return &format
}

// CompleteWith makes the shell offer fixed values for a flag.
func CompleteWith(cmd *cobra.Command, flag string, values ...string) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag,
		cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp)))
}

func (f *Format) String() string { return string(*f) }

// Type names the value in the help.
func (*Format) Type() string { return "format" }

// Set takes the value from the command line.
func (f *Format) Set(value string) error {
	if value != string(Text) && value != string(JSON) {
		return errors.New("must be text or json")
	}
	*f = Format(value)
	return nil
}

// Print writes value as JSON, or has asText write it for people.
func (f *Format) Print(cmd *cobra.Command, value any, asText func(*text.Printer)) error {
	if *f == JSON {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(value)
	}
	printer := text.NewPrinter(cmd.OutOrStdout())
	asText(printer)
	return printer.Err()
}
