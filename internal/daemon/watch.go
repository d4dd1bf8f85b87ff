package daemon

import (
	"context"
	"fmt"

	"github.com/fsnotify/fsnotify"
	"k8s.io/klog/v2"
)

// watchConfigFile returns a function that fails once the file is written or
// renamed, so that the supervisor restarts the daemon with the new settings.
// As in kube-proxy, a ConfigMap update does not count: the kubelet swaps a link
// and removes the old file, and all nodes would restart at once.
func watchConfigFile(path string) (func(context.Context) error, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, err
	}
	if err := watcher.Add(path); err != nil {
		_ = watcher.Close()
		return nil, err
	}
	return func(ctx context.Context) error {
		defer watcher.Close()
		for {
			select {
			case <-ctx.Done():
				return nil
			case err := <-watcher.Errors:
				klog.FromContext(ctx).Error(err, "A change of the configuration file may go unnoticed", "path", path)
			case event := <-watcher.Events:
				if event.Has(fsnotify.Write) || event.Has(fsnotify.Rename) {
					return fmt.Errorf("the configuration file %s changed: exiting, to be started again", path)
				}
			}
		}
	}, nil
}
