package dataset

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"net/http"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
)

// Version changes whenever the stored objects do, so that no older cache is used.
const Version = 1

// etcd's default limits are 128 operations and 1.5 MiB in a request.
const (
	maxTxnPuts  = 128
	maxTxnBytes = 1 << 20
)

type txn struct {
	Success []operation `json:"success"`
}

type operation struct {
	Put struct {
		Key   []byte `json:"key"`
		Value []byte `json:"value"`
	} `json:"requestPut"`
}

// Load writes the cluster into an etcd that no API server uses yet, in the API
// server's storage format. That takes seconds where API requests take minutes.
func (c *Cluster) Load(ctx context.Context, etcdURL string) error {
	encoder := protobuf.NewSerializer(nil, nil)
	var batch txn
	size := 0
	for key, object := range c.stored() {
		value, err := runtime.Encode(encoder, object)
		if err != nil {
			return fmt.Errorf("encode %s: %w", key, err)
		}
		if len(batch.Success) == maxTxnPuts || size+len(value) > maxTxnBytes {
			if err := batch.commit(ctx, etcdURL); err != nil {
				return err
			}
			batch, size = txn{}, 0
		}
		var op operation
		op.Put.Key, op.Put.Value = []byte("/registry/"+key), value
		batch.Success = append(batch.Success, op)
		size += len(value)
	}
	return batch.commit(ctx, etcdURL)
}

func (c *Cluster) stored() iter.Seq2[string, runtime.Object] {
	return func(yield func(string, runtime.Object) bool) {
		seen := map[string]bool{}
		for _, s := range c.All() {
			if !seen[s.Namespace] && !yield("namespaces/"+s.Namespace, namespace(s.Namespace)) {
				return
			}
			seen[s.Namespace] = true
			if !yield("services/specs/"+s.Namespace+"/"+s.Name, s.Object()) ||
				!yield("ipaddresses/"+s.IP.String(), s.ipAddress()) {
				return
			}
			for _, slice := range s.Slices {
				if !yield("endpointslices/"+s.Namespace+"/"+slice.Name, slice.Object()) {
					return
				}
			}
		}
	}
}

func (t txn) commit(ctx context.Context, etcdURL string) error {
	body, err := json.Marshal(t)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, etcdURL+"/v3/kv/txn", bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return fmt.Errorf("write to etcd: %w", err)
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err != nil {
		return fmt.Errorf("read etcd's answer: %w", err)
	}
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("write to etcd: %s: %s", response.Status, answer)
	}
	return nil
}
