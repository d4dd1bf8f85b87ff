// Command bom writes what a built binary owes to others: a CycloneDX SBOM, and
// the licences and notices of its modules. Both come from the list that the Go
// linker put in the binary, so they name exactly what is linked.
//
// Run it in the module that the binary was built from.
package main

import (
	"debug/buildinfo"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bom:", err)
		os.Exit(1)
	}
}

func run() error {
	version := flag.String("version", "", "the binary's version")
	date := flag.String("date", "", "the time of the release, in RFC 3339")
	sbomPath := flag.String("sbom", "sbom.cdx.json", "where to write the SBOM")
	noticesPath := flag.String("notices", "THIRD_PARTY_NOTICES", "where to write the notices")
	flag.Parse()
	if flag.NArg() != 1 {
		return errors.New("name one binary")
	}
	info, err := buildinfo.ReadFile(flag.Arg(0))
	if err != nil {
		return err
	}
	modules, err := linkedModules(info)
	if err != nil {
		return err
	}
	program := filepath.Base(flag.Arg(0))
	sbom, err := cycloneDX(module{path: info.Main.Path, version: *version}, program, *date, modules)
	if err != nil {
		return err
	}
	text, err := notices(program, modules)
	if err != nil {
		return err
	}
	return errors.Join(os.WriteFile(*sbomPath, sbom, 0o644), os.WriteFile(*noticesPath, text, 0o644))
}
