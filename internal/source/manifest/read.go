// Package manifest reads Services, EndpointSlices and the Node from YAML or
// JSON files, in place of an API server. It applies the API's defaults, checks
// the fields that become rules, and can follow the files as they change.
package manifest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/source/textfile"
)

// Stdin is the path that stands for standard input.
const Stdin = "-"

// maxDocuments counts the items of large lists too. A dump of a 5,000-node
// cluster has 25,000.
const maxDocuments = 250_000

var (
	// fileLimit is several times a dump of a 5,000-node cluster.
	fileLimit = textfile.Size{Bytes: 512 << 20, Values: 50_000_000}
	// aliasLimit keeps a small file from taking as long as the largest: see BenchmarkAliases.
	aliasLimit = textfile.Size{Bytes: 32 << 20, Values: 2_000_000}

	errManyDocuments = fmt.Errorf("more than %d documents or list items in one file; split it up", maxDocuments)
	errLargeFile     = fmt.Errorf("larger than the limit of %s for one file; split it up", fileLimit)
	errManyAliases   = fmt.Errorf("its YAML aliases stand for more than %s; split it up", aliasLimit)
)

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
	text, err := readFile(path, stdin)
	if path == Stdin {
		path = "<stdin>"
	}
	if errors.Is(err, textfile.ErrTooLarge) {
		return fileError(path, errLargeFile)
	} else if err != nil {
		return fileError(path, err)
	}
	pieces, err := split(piece{Text: text, file: path})
	if err != nil {
		return err
	}
	var written, aliased textfile.Size
	for _, p := range pieces {
		values, err := p.parse()
		if err := cmp.Or(ctx.Err(), err); err != nil {
			return err
		}
		written = written.Plus(p.Size())
		for _, v := range values {
			aliased = aliased.Plus(v.document.Aliased)
			if written.Plus(aliased).Exceeds(fileLimit) {
				return fileError(path, errLargeFile)
			} else if aliased.Exceeds(aliasLimit) {
				return fileError(path, errManyAliases)
			}
			if err := c.add(v); err != nil {
				return err
			}
		}
	}
	return nil
}
