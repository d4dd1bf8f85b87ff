package e2e

import (
	"os"
	"time"
)

// inGuest says that the tests run under qemu (hack/guest.sh), on a kernel with IPVS.
var inGuest = os.Getenv("SLUICE_TEST_LINUX") != ""

// A guest is slow, so its load is light and its clients are patient.
const (
	guestPause    = 150 * time.Millisecond
	guestAnswer   = 30 * time.Second
	guestPatience = 5 * time.Minute
)
