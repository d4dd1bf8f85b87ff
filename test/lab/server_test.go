package lab

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// loseReset makes a request whose reset does not reach the server, and returns
// one that has the same addresses and ports.
func loseReset(t *testing.T, node *Node, from *Namespace, request Request) Request {
	t.Helper()
	rule := func(command string) {
		_, err := node.IPTables(NFT, IPv4, command, "FORWARD", "-p", "tcp", "--tcp-flags", "RST", "RST", "-j", "DROP")
		must(t, err)
	}
	rule("-A")
	defer rule("-D")
	result := from.Ask(request)
	must(t, result.Err)
	request.FromPort = result.Client.Port()
	return request
}

func TestALostResetCostsTheNextConnectionASYNUnlessTheServerProbes(t *testing.T) {
	node, outside := newNode(t)
	pod, err := node.AddPod("pod")
	must(t, err)
	server, err := pod.Serve(TargetPort)
	must(t, err)
	request := Request{To: pod.IPs.Port(IPv4, TargetPort), Timeout: time.Minute}

	got := outside.Ask(loseReset(t, node, outside, request))
	if got.Outcome != Lost || !strings.Contains(got.Err.Error(), "retransmitted") {
		t.Errorf("the next request was %s, want it lost to a retransmission", got)
	}

	server.ProbeIdleClients(10 * time.Millisecond)
	again := loseReset(t, node, outside, request)
	must(t, Eventually(t.Context(), time.Minute, func() error {
		open, err := pod.Output(exec.Command("ss", "-tnH"))
		if open != "" {
			return errors.New("the server still has " + open)
		}
		return err
	}))
	if got := outside.Ask(again); got.Outcome != Served {
		t.Errorf("the next request to a server that probes was %s", got)
	}
}

func TestWaitingLongerTellsALateAnswerFromALostPacket(t *testing.T) {
	node, outside := newNode(t)
	pod, err := node.AddPod("pod")
	must(t, err)
	server, err := pod.Serve(TargetPort)
	must(t, err)
	timeOut := func(request Request) *Flow {
		request.Timeout = 50 * time.Millisecond
		flow, result := outside.Open(request)
		t.Cleanup(flow.Close)
		if !errors.Is(result.Err, os.ErrDeadlineExceeded) {
			t.Fatalf("%s was %s, want it to time out", request, result)
		}
		return flow
	}

	// A listener that nobody accepts from is what a starved server looks like.
	var listener net.Listener
	must(t, pod.Do(func() (err error) { listener, err = net.Listen("tcp", ":9"); return err }))
	defer listener.Close()
	starved := timeOut(Request{To: pod.IPs.Port(IPv4, 9)})
	conn, err := listener.Accept()
	must(t, err)
	go server.answerStream(conn)
	if got := starved.KeepWaiting(time.Minute); got.Outcome != Served {
		t.Errorf("a late answer was %s", got)
	}

	_, err = node.IPTables(NFT, IPv4, "-P", "FORWARD", "DROP")
	must(t, err)
	to := pod.IPs.Port(IPv4, TargetPort)
	syn, datagram := timeOut(Request{To: to}), timeOut(Request{Protocol: UDP, To: to})
	_, err = node.IPTables(NFT, IPv4, "-P", "FORWARD", "ACCEPT")
	must(t, err)
	if got := syn.KeepWaiting(time.Minute); got.Outcome != Lost || !strings.Contains(got.Err.Error(), "retransmitted") {
		t.Errorf("a dropped SYN was %s", got)
	}
	if got := datagram.KeepWaiting(100 * time.Millisecond); got.Outcome != Lost {
		t.Errorf("a dropped datagram was %s", got)
	}
}
