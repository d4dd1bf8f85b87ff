package manifest

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/sluice/sluice/internal/model"
)

// maxWarnings keeps a mistake that every object repeats from flooding the log.
const maxWarnings = 20

// maxNesting bounds lists of lists, as each level scans all that it holds.
const maxNesting = 5

// apiVersions has the kinds that are read.
var apiVersions = map[string]string{
	"Service":       "v1",
	"Node":          "v1",
	"EndpointSlice": discoveryv1.SchemeGroupVersion.String(),
}

// collector turns values into a Result.
type collector struct {
	result   Result
	nodeName string
	seen     map[objectKey]definition
	// endpoints counts objects of the kind that EndpointSlice replaced.
	endpoints int
	warnings  int
}

type objectKey struct{ kind, namespace, name string }

type definition struct {
	file string
	hash [sha256.Size]byte
}

func newCollector(nodeName string) *collector {
	update := &model.Update{}
	update.ReplaceServices()
	update.ReplaceEndpointSlices()
	update.ReplaceNodeAddresses()
	update.SetNode(nil)
	return &collector{result: Result{Update: update}, nodeName: nodeName, seen: map[objectKey]definition{}}
}

func (c *collector) finish() *Result {
	r := &c.result
	if c.nodeName == "" && r.Nodes > 1 {
		r.Update.SetNode(nil)
		r.NodeName = ""
	}
	if c.warnings > maxWarnings {
		r.Warnings = append(r.Warnings, fmt.Sprintf("%d more warnings are not shown", c.warnings-maxWarnings))
	}
	if c.endpoints > 0 && r.EndpointSlices == 0 {
		r.Warnings = append(r.Warnings,
			"Endpoints objects are not read; supply EndpointSlices (kubectl get endpointslices)")
	}
	return r
}

func (c *collector) warn(v value, field, format string, args ...any) {
	c.warnings++
	if c.warnings <= maxWarnings {
		c.result.Warnings = append(c.result.Warnings, v.errorAt(field, format, args...).Error())
	}
}

// add takes an object, a list, an array or an empty document.
func (c *collector) add(v value) error {
	if string(v.json) == "null" {
		return nil
	} else if v.json[0] == '[' {
		return c.addElements(v)
	}
	h, err := v.header()
	if err != nil {
		return err
	}
	if implied, isList := h.itemType(); isList && h.Items != nil {
		v.path, v.json, v.implied = v.path+".items", h.Items, implied
		return c.addElements(v)
	} else if h.Kind == "List" {
		return v.errorAt("kind", "this List has no items")
	} else if h.Items != nil && strings.HasSuffix(strings.ToLower(h.Kind), "list") {
		return v.errorAt("kind", "unknown kind %q; a list's kind ends in List, in that spelling", h.Kind)
	}
	if ours, err := isOurs(v, h.TypeMeta); !ours {
		if h.Kind == "Endpoints" {
			c.endpoints++
		}
		return err
	}
	switch h.Kind {
	case "Service":
		return c.addService(v)
	case "EndpointSlice":
		return c.addEndpointSlice(v)
	default:
		return c.addNode(v, h)
	}
}

func (c *collector) addElements(v value) error {
	var items []json.RawMessage
	if strings.Count(v.path, "[") >= maxNesting || json.Unmarshal(v.json, &items) != nil {
		return v.errorAt("", "expected a list of objects")
	}
	for i, item := range items {
		element := v
		element.path, element.json = fmt.Sprintf("%s[%d]", v.path, i), item
		if err := c.add(element); err != nil {
			return err
		}
	}
	return nil
}

// isOurs tells the kinds that are read from those that are skipped. A near
// miss is an error, since skipping it would take a Service off the air.
func isOurs(v value, t metav1.TypeMeta) (bool, error) {
	group, _, hasGroup := strings.Cut(t.APIVersion, "/")
	if hasGroup && strings.Contains(group, ".") && !strings.HasPrefix(group, "discovery.") {
		return false, nil // Such as a Knative Service.
	}
	if want, ok := apiVersions[t.Kind]; ok {
		if t.APIVersion != want {
			return false, v.errorAt("apiVersion", "kind %s needs apiVersion %q, not %q", t.Kind, want, t.APIVersion)
		}
		return true, nil
	}
	for kind := range apiVersions {
		got, want := strings.ToLower(t.Kind), strings.ToLower(kind)
		if len(got) < 2*len(want) && levenshtein.ComputeDistance(got, want) <= min(2, len(want)/3) {
			return false, v.errorAt("kind", "unknown kind %q; did you mean %s?", t.Kind, kind)
		}
	}
	if len(validation.IsDNS1035Label(strings.ToLower(t.Kind))) > 0 {
		return false, v.errorAt("kind", "%q cannot be the name of a kind", t.Kind)
	}
	return false, nil
}

type object interface {
	runtime.Object
	metav1.Object
}

// admit does what an API server would: it decodes v into o, and then has check
// apply the defaults and find the first fault. A later object of the same name
// replaces the earlier one, and is not added to count.
func admit[T object](c *collector, v value, kind string, o T, check func(*checks, T), count *int) error {
	unknown, err := decode(v, o)
	if err != nil {
		return err
	}
	found := &checks{seen: map[string]bool{}}
	check(found, o)
	if kind != "Node" {
		o.SetNamespace(cmp.Or(o.GetNamespace(), metav1.NamespaceDefault))
		found.name(field.NewPath("metadata", "namespace"), o.GetNamespace(), validation.IsDNS1123Label)
	}
	name := kind + " " + strconv.Quote(strings.TrimPrefix(o.GetNamespace()+"/"+o.GetName(), "/"))
	if fault := found.fault; fault != nil && len(unknown) > 0 {
		return v.errorAt(fault.Field, "%s: %v (note the unknown field %q)", name, fault, unknown[0])
	} else if fault != nil {
		return v.errorAt(fault.Field, "%s: %v", name, fault)
	}
	for _, path := range unknown {
		c.warn(v, path, "%s: unknown field %q is ignored", name, path)
	}
	key := objectKey{kind, o.GetNamespace(), o.GetName()}
	this := definition{v.file, sha256.Sum256(v.json)}
	if earlier, repeated := c.seen[key]; !repeated {
		*count++
	} else if earlier.hash != this.hash {
		c.warn(v, "metadata.name", "%s replaces its earlier definition in %s", name, earlier.file)
	}
	c.seen[key] = this
	return nil
}

func (c *collector) addService(v value) error {
	s := &corev1.Service{}
	if err := admit(c, v, "Service", s, (*checks).service, &c.result.Services); err != nil {
		return err
	}
	c.result.Update.SetService(s)
	// Only an API server could have filled these in.
	if s.Spec.ClusterIP == "" && s.Spec.Type != corev1.ServiceTypeExternalName {
		c.warn(v, "spec", "Service \"%s/%s\" has no clusterIP, so it gets no rules", s.Namespace, s.Name)
		return nil
	}
	for i, port := range s.Spec.Ports {
		if s.Spec.Type == corev1.ServiceTypeNodePort && port.NodePort == 0 {
			c.warn(v, fmt.Sprintf("spec.ports[%d]", i),
				"Service \"%s/%s\" has no nodePort for port %d, and none is allocated", s.Namespace, s.Name, port.Port)
		}
	}
	return nil
}

func (c *collector) addEndpointSlice(v value) error {
	slice := &discoveryv1.EndpointSlice{}
	if err := admit(c, v, "EndpointSlice", slice, (*checks).endpointSlice, &c.result.EndpointSlices); err != nil {
		return err
	}
	if slice.Labels[discoveryv1.LabelServiceName] == "" {
		c.warn(v, "metadata.labels", "EndpointSlice \"%s/%s\" has no label %s, so it belongs to no Service",
			slice.Namespace, slice.Name, discoveryv1.LabelServiceName)
	}
	c.result.Update.SetEndpointSlice(slice)
	return nil
}

func (c *collector) addNode(v value, h header) error {
	// Of another node only the addresses matter, so a fault elsewhere in it is none.
	var known corev1.Node
	_ = json.Unmarshal(v.json, &known)
	c.result.Update.SetNodeAddresses(&known)
	if c.nodeName != "" && string(h.Metadata.Name) != strconv.Quote(c.nodeName) {
		c.result.Nodes++
		return nil
	}
	node := &corev1.Node{}
	if err := admit(c, v, "Node", node, (*checks).node, &c.result.Nodes); err != nil {
		return err
	}
	c.result.NodeName = node.Name
	c.result.Update.SetNode(node)
	return nil
}
