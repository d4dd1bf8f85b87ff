package lab

import (
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

const module = "github.com/sluice/sluice"

// FindBinary looks for a program such as etcd, kube-apiserver or upstream's
// kube-proxy in KUBEBUILDER_ASSETS, then in PATH.
func FindBinary(name string) (string, error) {
	if dir := os.Getenv("KUBEBUILDER_ASSETS"); dir != "" {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return filepath.Abs(path)
		}
	}
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("%s is in neither KUBEBUILDER_ASSETS nor PATH (make test fetches it): %w", name, err)
	}
	return path, nil
}

// ProxyBinary returns the proxy under test: the file that SLUICE_TEST_PROXY
// names, or else a build of cmd/sluice in dir. After Enter there is no network,
// so the build needs the modules downloaded.
func ProxyBinary(dir string) (string, error) {
	if path := os.Getenv("SLUICE_TEST_PROXY"); path != "" {
		return exec.LookPath(path)
	}
	path := filepath.Join(dir, "sluice")
	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", path, module+"/cmd/sluice")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build sluice: %w\n%s", err, out)
	}
	return path, nil
}

// IsSluice reports whether a binary was built from this module, whatever its name.
func IsSluice(binary string) bool {
	info, err := buildinfo.ReadFile(binary)
	return err == nil && info.Main.Path == module
}

// WriteScript writes an executable file. It keeps other goroutines from forking
// meanwhile: their children would hold it open, and running it would fail.
func WriteScript(path, text string) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return os.WriteFile(path, []byte(text), 0o700)
}
