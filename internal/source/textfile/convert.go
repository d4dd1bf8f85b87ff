package textfile

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"go.yaml.in/yaml/v4"
)

// converter turns parsed YAML into JSON with the meaning that kubectl and kube-proxy
// give it. The parser's own conversion follows YAML 1.2 where they follow 1.1, and
// does not bound the bytes that aliases stand for.
type converter struct {
	lineOffset int
	// expanded is the size of the whole text, plus what the aliases so far stand for.
	expanded Size

	current Document
	anchors map[*yaml.Node]converted
}

// converted is the value of a node, in the types of encoding/json. Aliases share it.
type converted struct {
	value any
	size  Size
}

// booleans are the words that only YAML 1.1 takes for true and false.
var booleans = map[string]bool{
	"y": true, "Y": true, "yes": true, "Yes": true, "YES": true, "on": true, "On": true, "ON": true,
	"n": false, "N": false, "no": false, "No": false, "NO": false, "off": false, "Off": false, "OFF": false,
}

func (c *converter) document(root *yaml.Node) (Document, error) {
	c.current = Document{firstLine: c.lineOffset + 1, tree: func() *yaml.Node { return root }}
	c.anchors = map[*yaml.Node]converted{}
	content, err := c.convert(root.Content[0])
	if err == nil {
		c.current.JSON, err = json.Marshal(content.value)
	}
	return c.current, err
}

func (c *converter) errorAt(node *yaml.Node, format string, args ...any) Error {
	return Error{c.lineOffset + node.Line, "invalid YAML: " + fmt.Sprintf(format, args...)}
}

func (c *converter) convert(node *yaml.Node) (converted, error) {
	if node.Kind == yaml.AliasNode {
		return c.alias(node)
	}
	result, children := converted{size: Size{len(node.Value), 1}}, make([]any, len(node.Content))
	for i, child := range node.Content {
		part, err := c.convert(child)
		if err != nil {
			return result, err
		}
		children[i], result.size = part.value, result.size.Plus(part.size)
	}
	var err error
	switch truth, isBoolean := booleans[node.Value]; {
	case node.Kind == yaml.MappingNode:
		result.value, err = c.mapping(node, children)
	case node.Kind == yaml.SequenceNode:
		result.value = children
	case isBoolean && (node.Style == 0 || node.Tag == "!!bool"):
		result.value = truth
	case node.Tag == "!!str" || node.Tag == "!!timestamp" || node.Tag == "!!merge":
		result.value = node.Value
	default:
		var scalar any
		err = node.Decode(&scalar)
		result.value = scalar
	}
	if node.Anchor != "" {
		c.anchors[node] = result
	}
	return result, err
}

func (c *converter) alias(node *yaml.Node) (converted, error) {
	target, complete := c.anchors[node.Alias]
	c.expanded, c.current.Aliased = c.expanded.Plus(target.size), c.current.Aliased.Plus(target.size)
	if !complete {
		return target, c.errorAt(node, "anchor '%s' value contains itself", node.Value)
	} else if c.expanded.Exceeds(ObjectLimit) {
		return target, Error{c.lineOffset + 1, tooLarge}
	}
	return target, nil
}

// mapping pairs up the keys and values in children, and applies merge keys ("<<") where they stand.
func (c *converter) mapping(node *yaml.Node, children []any) (map[string]any, error) {
	result, written := make(map[string]any, len(children)/2), map[string]bool{}
	for i := 0; i < len(children); i += 2 {
		keyNode, value := node.Content[i], children[i+1]
		if keyNode.Tag == "!!merge" {
			sources, isList := value.([]any)
			if !isList {
				sources = []any{value}
			}
			for _, source := range slices.Backward(sources) { // The first one wins.
				merged, ok := source.(map[string]any)
				if !ok {
					return nil, c.errorAt(keyNode, "only mappings can be merged")
				}
				maps.Copy(result, merged)
			}
			continue
		}
		switch children[i].(type) {
		case nil, []any, map[string]any:
			return nil, c.errorAt(keyNode, "a key must be text; is this a template that was not filled in?")
		}
		key := fmt.Sprint(children[i])
		if written[key] {
			repeat := Error{c.lineOffset + keyNode.Line, fmt.Sprintf("key %q already set in map", key)}
			c.current.Repeated = append(c.current.Repeated, repeat)
		}
		result[key], written[key] = value, true
	}
	return result, nil
}
