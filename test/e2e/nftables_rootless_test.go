package e2e

import (
	"strings"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

func TestTheNFTablesPlaneServesInAUserNamespace(t *testing.T) {
	t.Parallel()
	binary, err := sluiceBinary()
	if err != nil {
		t.Fatal(err)
	}
	w := newWorldIn(t, lab.NewRootlessCluster, binary, lab.NFTables)
	web, _ := w.everyKindOfService() // Their rules are several times what the socket takes.
	sticky := w.service("sticky", ready(w.a1, w.b1, w.b2), affinity(3600))
	w.start(nftablesMode)
	w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
	w.expect(w.outside, balancer, masqueradedTo(w.a1, w.b1))
	crowd := w.newCrowd(clusterIP(sticky))
	crowd.expectStillAt(crowd.visit())

	w.nft("flush ruleset")
	w.awaitLog("The rules are repaired")
	w.await(w.client, clusterIP(web).over(lab.TCP), servedBy(w.a1, w.b1))
	if log := w.proxies[w.a].Log(); strings.Contains(log, "quarantine") {
		t.Errorf("a Service is in quarantine:\n%s", log)
	}

	// Root in a user namespace of its own has no say over the node's network.
	options := w.options(nftablesMode)
	options.Launcher = []string{"unshare", "--user", "--map-root-user"}
	w.launch(w.a, options)
	w.awaitLog("NET_ADMIN")
}
