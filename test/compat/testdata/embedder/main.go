// Embedder uses Sluice as its docs and examples do, and must never need a change. It
// prints the paths of the JSON fields in the answers, and then one answer.
package main

import (
	"fmt"
	"log"
	"reflect"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/pkg/proxier"
)

func main() {
	printFields("status", reflect.TypeFor[proxier.Status]())
	printFields("query", reflect.TypeFor[proxier.Query]())
	printFields("explanation", reflect.TypeFor[proxier.Explanation]())
	printFields("health", reflect.TypeFor[proxier.Health]())

	var update proxier.Update
	update.SetService(&v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"},
		Spec:       v1.ServiceSpec{ClusterIP: "10.96.0.10", Ports: []v1.ServicePort{{Port: 80}}},
	})
	answer, err := proxier.ExplainOffline(proxier.DefaultConfig("node-1"), &update, proxier.Query{Target: "shop/web"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(answer.Frontends[0].Verdict, answer.Frontends[0].Reason)
}

func printFields(path string, t reflect.Type) {
	for t.Kind() == reflect.Slice || t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	fmt.Println(path, t.Kind())
	if t.Kind() != reflect.Struct {
		return
	}
	for field := range t.Fields() {
		if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); field.IsExported() {
			printFields(path+"/"+field.Name+":"+key, field.Type)
		}
	}
}
