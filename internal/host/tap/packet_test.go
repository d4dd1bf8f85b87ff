package tap

import (
	"testing"

	"golang.org/x/sys/unix"
)

func FuzzRefusal(f *testing.F) {
	f.Add(append([]byte{0x45, 9: unix.IPPROTO_ICMP, 20: 3, 28: 0x4f}, make([]byte, 30)...))
	f.Add(append([]byte{0x60, 6: unix.IPPROTO_TCP, 53: RST | ACK}, make([]byte, 6)...))
	f.Fuzz(func(t *testing.T, data []byte) {
		p, ok := Parse(data)
		if !ok {
			return
		}
		if flow, _, ok := p.Refusal(); ok && (!flow.From.IsValid() || !flow.To.IsValid()) {
			t.Errorf("got %+v", flow)
		}
	})
}
