// Package manifest reads Services, EndpointSlices and the Node from YAML or
// JSON files, in place of an API server. It applies the API's defaults, checks
// the fields that become rules, and can follow the files as they change.
package manifest

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/sluice/sluice/internal/model"
)

// Stdin is the path that stands for standard input.
const Stdin = "-"

// Result is the content of a set of manifests.
type Result struct {
	// Update replaces all Services and EndpointSlices, and sets the Node.
	Update *model.Update
	// Services and EndpointSlices count the objects, and Nodes counts every
	// Node, not only ours.
	Services, EndpointSlices, Nodes int
	// NodeName is the name of the Node in Update, or empty if there is none.
	NodeName string
	// Warnings name what was accepted but is probably a mistake.
	Warnings []string
}

// Read loads files and folders; the path Stdin reads stdin. Of the Nodes it
// takes the one called nodeName or, if that is empty, the only one. An error
// in a file starts with the file's name and the line.
func Read(paths []string, stdin io.Reader, nodeName string) (*Result, error) {
	return readPaths(context.Background(), paths, stdin, nodeName)
}

func readPaths(ctx context.Context, paths []string, stdin io.Reader, nodeName string) (*Result, error) {
	c := newCollector(nodeName)
	for _, path := range paths {
		names := []string{path}
		if path != Stdin {
			files, err := takeSnapshot(path)
			if err != nil {
				return nil, err
			}
			names = files.names()
		}
		if len(names) == 0 {
			return nil, fmt.Errorf("%s: the folder has no .yaml, .yml or .json file", path)
		}
		for _, name := range names {
			if err := c.addFile(ctx, name, stdin); err != nil {
				return nil, err
			}
		}
	}
	return c.finish(), nil
}

func (c *collector) addFile(ctx context.Context, path string, stdin io.Reader) error {
	whole, err := readFile(path, stdin)
	if err != nil {
		return err
	}
	documents, err := whole.documents()
	if err != nil {
		return err
	}
	var total weight
	count := 0
	for _, document := range documents {
		pieces, err := document.items()
		if err != nil {
			return err
		}
		if count += len(pieces); max(count, len(documents)) > maxDocuments {
			return fileError(whole.file, errManyDocuments)
		}
		for _, p := range pieces {
			v, err := p.convert()
			if total.add(v.weight); err == nil && !total.fits(fileLimit) {
				return fileError(whole.file, errHeavyFile)
			}
			if err == nil {
				err = c.add(v)
			}
			if err := cmp.Or(ctx.Err(), err); err != nil {
				return err
			}
		}
	}
	return nil
}
