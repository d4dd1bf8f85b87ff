package failover

import (
	"time"

	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/pkg/report"
)

// evidence is what an inquiry knows of an endpoint that has answered nobody since the first complaint.
type evidence struct {
	// probe is what the node's own probes of it met.
	probe report.ProbeResult
	// addressLives says that another of its ports answers or refuses.
	addressLives bool
	// mute says that its port need not answer anything, as with any UDP but DNS.
	mute bool
	// local says that it is on this node, whose probes no network policy can deny.
	local bool

	// siblingAnswers says that another endpoint of the Service answers the probes. With
	// likeSibling, a network policy would deny them that one if it denies them the suspect.
	siblingAnswers, likeSibling bool
	// servedElsewhere says that another endpoint answers a client that complains.
	servedElsewhere bool

	// pinned says that those clients cannot show that, since they do not get to another endpoint.
	pinned bool
	// maybeLate says that the complaint is of one moment's datagrams, whose answers may still come.
	maybeLate bool

	// formerClient says that it used to answer a client that complains, and hadClients that
	// it used to answer any. selective says that it lately did so while others complained.
	formerClient, hadClients, selective bool
}

// cause returns what the probes say is wrong.
func (e evidence) cause() liveness.Cause {
	switch {
	case e.probe == report.Refused:
		return liveness.Refusing
	case e.probe != report.Silent:
		return liveness.None
	case !e.addressLives:
		return liveness.Dead
	case e.mute:
		return liveness.None
	}
	return liveness.Silent
}

// probesCount reports whether the probes would be answered if the endpoint were well.
func (e evidence) probesCount() bool { return e.likeSibling || e.local && e.siblingAnswers }

// convicts reports whether the fault is the endpoint's. If it were the client's, a policy's or
// the node's own, the siblings would fail in the same way.
func (e evidence) convicts() bool {
	switch {
	case e.cause() == liveness.None:
		return false
	case e.probesCount():
		return true
	case e.mute, e.maybeLate: // Silence may be all that clients can expect.
		return false
	}
	return e.servedElsewhere || e.pinned && e.formerClient && e.siblingAnswers
}

// patience is how long other clients get to show that the endpoint still answers them.
func (e evidence) patience() time.Duration {
	switch {
	case e.local:
		return 0
	case e.formerClient || !e.hadClients:
		return 200 * time.Millisecond
	case e.selective:
		return 15 * time.Second
	}
	return time.Second
}

// certain reports whether the probes alone can be trusted to tell when the endpoint is back.
func (e evidence) certain() bool {
	return e.probesCount() && (e.local || e.formerClient || !e.hadClients)
}

// reason puts a verdict's evidence into words.
func (e evidence) reason() string {
	what := map[liveness.Cause]string{
		liveness.Dead:     "its address answers neither clients nor probes",
		liveness.Refusing: "its port refuses clients and probes",
		liveness.Silent:   "its port answers neither clients nor probes",
	}[e.cause()]
	if e.siblingAnswers {
		return what + ", while another endpoint answers probes"
	}
	return what + ", while another endpoint answers the same client"
}
