package main

import (
	"encoding/json"
	"strings"
)

// document is the part of CycloneDX 1.5 that a list of Go modules needs.
type document struct {
	Format      string `json:"bomFormat"`
	SpecVersion string `json:"specVersion"`
	Version     int    `json:"version"`
	Metadata    struct {
		Timestamp string    `json:"timestamp,omitempty"`
		Component component `json:"component"`
	} `json:"metadata"`
	Components   []component  `json:"components"`
	Dependencies []dependency `json:"dependencies"`
}

type component struct {
	Ref     string `json:"bom-ref"`
	Type    string `json:"type"`
	Name    string `json:"name"`
	Version string `json:"version"`
	PURL    string `json:"purl"`
}

type dependency struct {
	Ref       string   `json:"ref"`
	DependsOn []string `json:"dependsOn"`
}

func (m module) component(kind, name string) component {
	// Scanners know the standard library by its bare version.
	purl := "pkg:golang/" + m.path + "@" + strings.ReplaceAll(strings.TrimPrefix(m.version, "go"), "+", "%2B")
	return component{Ref: purl, Type: kind, Name: name, Version: m.version, PURL: purl}
}

func cycloneDX(main module, program, date string, modules []module) ([]byte, error) {
	d := document{Format: "CycloneDX", SpecVersion: "1.5", Version: 1}
	d.Metadata.Timestamp, d.Metadata.Component = date, main.component("application", program)
	root := dependency{Ref: d.Metadata.Component.Ref}
	for _, m := range modules {
		c := m.component("library", m.path)
		d.Components, root.DependsOn = append(d.Components, c), append(root.DependsOn, c.Ref)
	}
	d.Dependencies = []dependency{root}
	text, err := json.MarshalIndent(d, "", "  ")
	return append(text, '\n'), err
}
