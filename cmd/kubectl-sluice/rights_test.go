package main

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/test/lab"
)

func TestTheDocumentedRightsSuffice(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	_, heard := w.service(nil, "a")
	w.addNode("node", newProxy(heard))

	manual, err := os.ReadFile("../../docs/fleet.md")
	w.must(err)
	var documented rbacv1.ClusterRole
	w.must(yaml.UnmarshalStrict(regexp.MustCompile("(?s)```yaml\n(rules:.*?)```").FindSubmatch(manual)[1], &documented))
	grant := func(user string, rules []rbacv1.PolicyRule) {
		rbac, meta := api.Client.RbacV1(), w.meta(w.name+user)
		_, err := rbac.ClusterRoles().
			Create(t.Context(), &rbacv1.ClusterRole{ObjectMeta: meta, Rules: rules}, metav1.CreateOptions{})
		w.must(err)
		_, err = rbac.ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
			ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: meta.Name},
			Subjects: []rbacv1.Subject{{Kind: "User", Name: user}},
		}, metav1.CreateOptions{})
		w.must(err)
	}
	grant("deployer", documented.Rules)
	grant("viewer", slices.DeleteFunc(documented.Rules, func(r rbacv1.PolicyRule) bool {
		return r.Resources[0] == "pods/proxy"
	}))

	for user, want := range map[string]outcome{
		"deployer": {0, "1 of 1 node"}, "viewer": {3, `cannot get resource "pods/proxy"`},
	} {
		w.must(lab.Eventually(t.Context(), patience, func() error { // until the authorizer has seen the role
			return w.run(fmt.Sprint(waitForWeb, "--as=", user)).is(want.code, want.text)
		}))
	}
}
