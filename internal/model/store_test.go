package model_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/modeltest"
)

func TestAHeadlessServiceIsKnownWhileItIsOne(t *testing.T) {
	name := model.Name{Namespace: modeltest.Namespace, Name: "db"}
	for what, end := range map[string]func(*model.Update){
		"deleted":     func(u *model.Update) { u.DeleteService(name.Namespace, name.Name) },
		"not listed":  (*model.Update).ReplaceServices,
		"given an IP": func(u *model.Update) { u.SetService(modeltest.Service("db", "10.96.0.1")) },
	} {
		store := model.NewStore()
		changes, _ := store.Apply(modeltest.List([]*corev1.Service{modeltest.Service("db", "None")}))
		if len(changes) > 0 || !store.Entry(name).Unproxied {
			t.Fatalf("got %+v and the changes %v, want an unproxied Service and none", store.Entry(name), changes)
		}
		u := &model.Update{}
		end(u)
		store.Apply(u)
		if store.Entry(name).Unproxied {
			t.Errorf("%s: it is still unproxied", what)
		}
	}
}
