package lab

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// Response is a whole HTTP response.
type Response struct {
	Status int
	Header http.Header
	Body   string
}

// Get fetches a URL with a literal IP address from inside the namespace.
func (ns *Namespace) Get(url string) (Response, error) {
	client := http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = ns.Do(func() error {
				conn, err = new(net.Dialer).DialContext(ctx, network, address)
				return err
			})
			return conn, err
		},
	}}
	response, err := client.Get(url)
	if err != nil {
		return Response{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return Response{response.StatusCode, response.Header, string(body)}, err
}

// ExpectStatus returns an error unless the URL answers with that status.
func (ns *Namespace) ExpectStatus(url string, status int) error {
	response, err := ns.Get(url)
	if err == nil && response.Status != status {
		return fmt.Errorf("%s answers %d, want %d: %s", url, response.Status, status, response.Body)
	}
	return err
}

// Metrics is one scrape, by metric name.
type Metrics map[string]*dto.MetricFamily

// Metrics scrapes the proxy.
func (p *Proxy) Metrics() (Metrics, error) {
	response, err := p.Node.Get(MetricsURL + "/metrics")
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	return parser.TextToMetricFamilies(strings.NewReader(response.Body))
}

// Sum adds up the series that have all the given "name=value" labels. A
// histogram contributes its count.
func (m Metrics) Sum(name string, labels ...string) float64 {
	var sum float64
	for _, series := range m[name].GetMetric() {
		matched := 0
		for _, pair := range series.GetLabel() {
			if slices.Contains(labels, pair.GetName()+"="+pair.GetValue()) {
				matched++
			}
		}
		if matched == len(labels) {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue() +
				float64(series.GetHistogram().GetSampleCount())
		}
	}
	return sum
}
