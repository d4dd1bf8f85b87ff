package manifest

import (
	"bytes"
	"fmt"

	yamlv3 "go.yaml.in/yaml/v3"
)

// maxDocuments counts the items of large lists too. A dump of a 5,000-node
// cluster has 25,000.
const maxDocuments = 250_000

// weight is what a text costs to parse: a value takes some hundred bytes, however short.
type weight struct{ bytes, values int }

var (
	// fileLimit is several times a dump of a 5,000-node cluster.
	fileLimit = weight{512 << 20, 50_000_000}
	// objectLimit is far above what an API server stores, which is under 3 MiB.
	objectLimit = weight{16 << 20, 500_000}

	errManyDocuments = fmt.Errorf("more than %d documents or list items in one file; split it into several", maxDocuments)
	errHeavyFile     = fmt.Errorf("larger than the limit of %s for one file; split it into several", fileLimit)
	errHeavyObject   = fmt.Errorf("this object is larger than %s; a list of that size must be laid out as by kubectl -o yaml or -o json", objectLimit)
)

func (w weight) String() string {
	return fmt.Sprintf("%d MiB or %d values (with aliases expanded)", w.bytes>>20, w.values)
}

func (w weight) fits(limit weight) bool { return w.bytes <= limit.bytes && w.values <= limit.values }

func (w *weight) add(other weight) { w.bytes, w.values = w.bytes+other.bytes, w.values+other.values }

// weigh needs no parser: each entry of a list or mapping takes one of these marks.
func weigh(text []byte) weight {
	w := weight{bytes: len(text)}
	for _, mark := range []byte(",:-?[{") {
		w.values += bytes.Count(text, []byte{mark})
	}
	return w
}

// addAliases adds what the aliases in a document stand for, without expanding
// them. On the way it checks that no key is repeated.
func (w *weight) addAliases(root *yamlv3.Node) error {
	anchors := map[*yamlv3.Node]weight{}
	var visit func(*yamlv3.Node) (weight, error)
	visit = func(node *yamlv3.Node) (weight, error) {
		if node.Alias != nil {
			if w.add(anchors[node.Alias]); !w.fits(objectLimit) {
				return weight{}, errHeavyObject
			}
			return anchors[node.Alias], nil
		}
		sum, keys := weight{len(node.Value), 1}, map[string]bool{}
		for i, child := range node.Content {
			if node.Kind == yamlv3.MappingNode && i%2 == 0 && child.Value != "<<" {
				if keys[child.Value] {
					return sum, fmt.Errorf("line %d: key %q already set in map", child.Line, child.Value)
				}
				keys[child.Value] = true
			}
			part, err := visit(child)
			if err != nil {
				return sum, err
			}
			sum.add(part)
		}
		if node.Anchor != "" {
			anchors[node] = sum
		}
		return sum, nil
	}
	_, err := visit(root)
	return err
}
