package model

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/pkg/report"
)

const (
	// AnnotationSlowStart is the time in which a Service's new endpoints reach their full share.
	AnnotationSlowStart = "sluice/slow-start"
	// AnnotationWeight is the weight of each endpoint of an EndpointSlice.
	AnnotationWeight = "sluice/weight"

	defaultWeight, maxWeight = 1, 1000
	maxSlowStart             = 24 * time.Hour
)

// annotation returns a value, cut short: a wrong one is kept only to be shown.
func annotation(annotations map[string]string, key string) string {
	const maxLength = 32
	value := strings.TrimSpace(annotations[key])
	if len(value) > maxLength {
		value = value[:maxLength-3] + "..."
	}
	return value
}

// parseSlowStart returns 0 and the value, if that is wrong.
func parseSlowStart(annotations map[string]string) (slowStart time.Duration, wrong string) {
	text := annotation(annotations, AnnotationSlowStart)
	if text == "" {
		return 0, ""
	}
	slowStart, err := time.ParseDuration(text)
	if err != nil || slowStart < 0 || slowStart > maxSlowStart {
		return 0, text
	}
	return slowStart, ""
}

// parseWeight returns the default and the value, if that is wrong.
func parseWeight(annotations map[string]string) (weight uint16, wrong string) {
	text := annotation(annotations, AnnotationWeight)
	if text == "" {
		return defaultWeight, ""
	}
	n, err := strconv.ParseUint(text, 10, 16)
	if err != nil || n > maxWeight {
		return defaultWeight, text
	}
	return uint16(n), ""
}

// Fallbacks returns the wrong annotations of a Service and its slices, with what is used in their place.
func (s Scheduling) Fallbacks(e Entry) (list []report.SchedulerFallback) {
	if e.Service == nil {
		return nil
	}
	add := func(f report.SchedulerFallback) {
		f.Service = e.Service.Name.String()
		list = append(list, f)
	}
	if used, reason := s.Choose(e.Service.Scheduler); reason != "" {
		add(report.SchedulerFallback{Asked: e.Service.Scheduler, Used: used.String(), Reason: reason})
	}
	if wrong := e.Service.WrongSlowStart; wrong != "" {
		add(report.SchedulerFallback{
			Annotation: AnnotationSlowStart, Asked: wrong, Used: "0s",
			Reason: "it must be a duration of up to 24h, such as 60s",
		})
	}
	for _, slice := range e.Slices {
		if slice.WrongWeight != "" {
			add(report.SchedulerFallback{
				Annotation: AnnotationWeight, Slice: slice.Name, Asked: slice.WrongWeight,
				Used:   strconv.Itoa(defaultWeight),
				Reason: fmt.Sprint("it must be a whole number from 0 to ", maxWeight),
			})
		}
	}
	return list
}

// MayChangeFallbacks reports whether the Service's Fallbacks may differ now.
func (c Change) MayChangeFallbacks() bool {
	wrong := func(s *Slice) bool { return s != nil && s.WrongWeight != "" }
	return !c.Endpoints || wrong(c.removed) || wrong(c.added)
}
