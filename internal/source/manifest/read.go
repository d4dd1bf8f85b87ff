// Package manifest reads Services, EndpointSlices and the Node from YAML or
// JSON files, in place of an API server. It applies the API's defaults, checks
// the fields that become rules, and can follow the files as they change.
package manifest

import (
	"fmt"
	"io"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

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
	c := newCollector(nodeName)
	for _, path := range paths {
		names, err := expand(path)
		if err != nil {
			return nil, err
		}
		if len(names) == 0 {
			return nil, fmt.Errorf("%s: the folder has no .yaml, .yml or .json file", path)
		}
		for _, name := range names {
			if err := c.addFile(name, stdin); err != nil {
				return nil, err
			}
		}
	}
	return c.finish(), nil
}

// batchSize is how many pieces are held as JSON at a time.
const batchSize = 256

func (c *collector) addFile(path string, stdin io.Reader) error {
	name, data, err := readFile(path, stdin)
	if err != nil {
		return err
	}
	whole, err := normalize(name, data)
	if err != nil {
		return err
	}
	pieces, err := split(whole)
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(pieces, batchSize) {
		for _, converted := range convertAll(batch) {
			if converted.err != nil {
				return converted.err
			}
			if err := c.add(converted.value); err != nil {
				return err
			}
		}
	}
	return nil
}

type conversion struct {
	value value
	err   error
}

// convertAll spreads the parsing of YAML, which is most of the work, over the
// cores. It keeps the order, so that the first error is the one reported.
func convertAll(pieces []piece) []conversion {
	results := make([]conversion, len(pieces))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, p := range pieces {
		group.Go(func() error {
			results[i].value, results[i].err = p.convert()
			return nil
		})
	}
	_ = group.Wait() // The errors are in the results.
	return results
}
