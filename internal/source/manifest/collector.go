package manifest

import (
	"crypto/sha256"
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
		r.Warnings = append(r.Warnings, "Endpoints objects are not read; supply EndpointSlices (kubectl get endpointslices)")
	}
	return r
}

func (c *collector) warn(v value, field, format string, args ...any) {
	if c.warnings++; c.warnings <= maxWarnings {
		c.result.Warnings = append(c.result.Warnings, v.errorAt(field, fmt.Sprintf(format, args...)).Error())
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
	if implied, isList := itemType(h.TypeMeta); isList && h.Items != nil {
		return c.addElements(value{v.piece, v.path + ".items", h.Items, implied})
	} else if h.Kind == "List" {
		return v.errorAt("kind", "this List has no items")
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
	elements, err := v.elements()
	if err != nil {
		return err
	}
	for _, element := range elements {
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
			return false, v.errorAt("apiVersion", fmt.Sprintf("kind %s needs apiVersion %q, not %q", t.Kind, want, t.APIVersion))
		}
		return true, nil
	}
	for kind := range apiVersions {
		if levenshtein.ComputeDistance(strings.ToLower(t.Kind), strings.ToLower(kind)) <= min(2, len(kind)/3) {
			return false, v.errorAt("kind", fmt.Sprintf("unknown kind %q; did you mean %s?", t.Kind, kind))
		}
	}
	if len(validation.IsDNS1035Label(strings.ToLower(t.Kind))) > 0 {
		return false, v.errorAt("kind", fmt.Sprintf("%q cannot be the name of a kind", t.Kind))
	}
	return false, nil
}

type object interface {
	runtime.Object
	metav1.Object
}

// admit does what an API server would: it decodes v into o, and then has
// prepare apply the defaults and check the result. It reports whether o is
// the first of its name; a later one replaces it.
func (c *collector) admit(v value, kind string, o object, prepare func() field.ErrorList) (first bool, err error) {
	unknown, err := v.decode(o)
	if err != nil {
		return false, err
	}
	problems := prepare()
	name := kind + " " + strconv.Quote(strings.TrimPrefix(o.GetNamespace()+"/"+o.GetName(), "/"))
	if len(problems) > 0 {
		cause := fmt.Sprintf("%s: %v", name, problems[0])
		if len(unknown) > 0 {
			cause += fmt.Sprintf(" (note the unknown field %q)", unknown[0])
		}
		return false, v.errorAt(problems[0].Field, cause)
	}
	for _, path := range unknown {
		c.warn(v, path, "%s: unknown field %q is ignored", name, path)
	}
	key := objectKey{kind, o.GetNamespace(), o.GetName()}
	this := definition{v.piece.file, sha256.Sum256(v.json)}
	earlier, repeated := c.seen[key]
	if repeated && earlier.hash != this.hash {
		c.warn(v, "metadata.name", "%s replaces its earlier definition in %s", name, earlier.file)
	}
	c.seen[key] = this
	return !repeated, nil
}

func (c *collector) addService(v value) error {
	service := &corev1.Service{}
	first, err := c.admit(v, "Service", service, func() field.ErrorList {
		defaultService(service)
		return validateService(service)
	})
	if err != nil {
		return err
	}
	if first {
		c.result.Services++
	}
	c.warnOfUnallocated(v, service)
	c.result.Update.SetService(service)
	return nil
}

// warnOfUnallocated points out what only an API server could have filled in.
func (c *collector) warnOfUnallocated(v value, s *corev1.Service) {
	if s.Spec.ClusterIP == "" && s.Spec.Type != corev1.ServiceTypeExternalName {
		c.warn(v, "spec", "Service \"%s/%s\" has no clusterIP, so it gets no rules", s.Namespace, s.Name)
		return
	}
	for i, port := range s.Spec.Ports {
		if s.Spec.Type == corev1.ServiceTypeNodePort && port.NodePort == 0 {
			c.warn(v, fmt.Sprintf("spec.ports[%d]", i), "Service \"%s/%s\" has no nodePort for port %d, and none is allocated", s.Namespace, s.Name, port.Port)
		}
	}
}

func (c *collector) addEndpointSlice(v value) error {
	slice := &discoveryv1.EndpointSlice{}
	first, err := c.admit(v, "EndpointSlice", slice, func() field.ErrorList {
		defaultEndpointSlice(slice)
		return validateEndpointSlice(slice)
	})
	if err != nil {
		return err
	}
	if first {
		c.result.EndpointSlices++
	}
	if slice.Labels[discoveryv1.LabelServiceName] == "" {
		c.warn(v, "metadata.labels", "EndpointSlice \"%s/%s\" has no label %s, so it belongs to no Service",
			slice.Namespace, slice.Name, discoveryv1.LabelServiceName)
	}
	c.result.Update.SetEndpointSlice(slice)
	return nil
}

func (c *collector) addNode(v value, h header) error {
	if c.nodeName != "" && string(h.Metadata.Name) != strconv.Quote(c.nodeName) {
		c.result.Nodes++
		return nil
	}
	node := &corev1.Node{}
	first, err := c.admit(v, "Node", node, func() field.ErrorList {
		defaultNode(node)
		return validateNode(node)
	})
	if err != nil {
		return err
	}
	if first {
		c.result.Nodes++
	}
	c.result.NodeName = node.Name
	c.result.Update.SetNode(node)
	return nil
}
