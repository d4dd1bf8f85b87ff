package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
)

// loadedEtcd returns a cached etcd data folder with the profile in it. Use only a copy.
func (b *Bench) loadedEtcd(ctx context.Context, profile dataset.Profile) (string, error) {
	name := fmt.Sprintf("%s-data%d", profile.FileName(), dataset.Version)
	for _, program := range []string{"etcd", "kube-apiserver"} {
		version, err := Version(ctx, program)
		if err != nil {
			return "", err
		}
		name += "-" + version[strings.LastIndex(version, " ")+1:]
	}
	dir := filepath.Join(b.CacheDir, name)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	b.Logf("%s: loading etcd into %s", profile, dir)
	if err := os.MkdirAll(b.CacheDir, 0o755); err != nil {
		return "", err
	}
	scratch, err := os.MkdirTemp(b.CacheDir, "loading-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	if err := load(ctx, filepath.Join(scratch, "data"), dataset.Generate(profile)); err != nil {
		return "", fmt.Errorf("load etcd: %w", err)
	}
	// Another run may have loaded the same profile meanwhile.
	if err := os.Rename(filepath.Join(scratch, "data"), dir); err != nil && !errors.Is(err, os.ErrExist) {
		return "", err
	}
	return dir, nil
}

// load fills dir, with the API server's own first objects too.
func load(ctx context.Context, dir string, data *dataset.Cluster) error {
	cp, err := lab.StartControlPlane(ctx, lab.ControlPlaneOptions{
		EtcdDir: dir,
		Preload: func(etcdURL string) error { return data.Load(ctx, etcdURL) },
	})
	if err != nil {
		return err
	}
	defer cp.Close()
	cp.APIServer.Kill()
	return cp.Etcd.Stop()
}

// Version is the first line that a program prints for --version. A bare name is
// looked up as the lab does.
func Version(ctx context.Context, program string) (string, error) {
	binary, err := lab.FindBinary(program)
	if err != nil {
		return "", err
	}
	out, err := exec.CommandContext(ctx, binary, "--version").Output()
	if err != nil {
		return "", fmt.Errorf("%s --version: %w", binary, err)
	}
	line, _, _ := strings.Cut(string(out), "\n")
	return line, nil
}
