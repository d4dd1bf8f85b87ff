package main

import (
	"context"
	"io"
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/component-base/metrics"

	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/proxier"
)

// Every exported name of the release, with its type where a program could name that.

// Package iptrestore.
var (
	_ iptrestore.Backend
	_ iptrestore.Cause
	_ iptrestore.Cause             = iptrestore.CauseLock
	_ func(error) iptrestore.Cause = iptrestore.CauseOf
	_ iptrestore.Cause             = iptrestore.CauseRejected
	_ iptrestore.Cause             = iptrestore.CauseSystem
	_ iptrestore.Cause             = iptrestore.CauseTimeout
	_ iptrestore.Cause             = iptrestore.CauseTooLong
	_ iptrestore.Chain
	_ string                         = new(iptrestore.Chain).Table
	_ string                         = new(iptrestore.Chain).Name
	_ func(*iptrestore.Chain) string = (*iptrestore.Chain).String
	_ iptrestore.Config
	_ map[string][]string                                                      = new(iptrestore.Config).Owned
	_ []iptrestore.Jump                                                        = new(iptrestore.Config).Jumps
	_ *iptrestore.Lock                                                         = new(iptrestore.Config).Lock
	_ func(holder iptrestore.Holder, waited time.Duration, next time.Duration) = new(iptrestore.Config).OnBusy
	_ func() bool                                                              = new(iptrestore.Config).Pending
	_ time.Duration                                                            = new(iptrestore.Config).ComparePeriod
	_ iptrestore.CountedRule
	_ string = new(iptrestore.CountedRule).Rule
	_ uint64 = new(iptrestore.CountedRule).Packets
	_ uint64 = new(iptrestore.CountedRule).Bytes
	_ iptrestore.Drift
	_ iptrestore.Chain               = new(iptrestore.Drift).Chain
	_ string                         = new(iptrestore.Drift).What
	_ func(*iptrestore.Drift) string = (*iptrestore.Drift).String
	_ error                          = iptrestore.ErrGaveWay
	_ error                          = iptrestore.ErrUnsupported
	_ iptrestore.Error
	_ iptrestore.Cause               = new(iptrestore.Error).Cause
	_ string                         = new(iptrestore.Error).Chain
	_ func(*iptrestore.Error) string = (*iptrestore.Error).Error
	_ iptrestore.Family
	_ iptrestore.Holder
	_ int                             = new(iptrestore.Holder).PID
	_ string                          = new(iptrestore.Holder).Command
	_ int                             = new(iptrestore.Holder).ParentPID
	_ string                          = new(iptrestore.Holder).ParentCommand
	_ func(*iptrestore.Holder) string = (*iptrestore.Holder).String
	_ iptrestore.Family               = iptrestore.IPv4
	_ iptrestore.Family               = iptrestore.IPv6
	_ iptrestore.Jump
	_ iptrestore.Chain = new(iptrestore.Jump).From
	_ string           = new(iptrestore.Jump).Rule
	_ iptrestore.Kernel
	_ func(*iptrestore.Kernel) iptrestore.Backend                                                               = (*iptrestore.Kernel).Backend
	_ func(*iptrestore.Kernel, context.Context, string) ([]string, error)                                       = (*iptrestore.Kernel).Chains
	_ func(*iptrestore.Kernel, context.Context, string, ...string) (map[string][]iptrestore.CountedRule, error) = (*iptrestore.Kernel).Counters
	_ func(*iptrestore.Kernel) iptrestore.Family                                                                = (*iptrestore.Kernel).Family
	_ func(*iptrestore.Kernel, context.Context, string, ...string) (map[string][]string, error)                 = (*iptrestore.Kernel).Rules
	_ func(*iptrestore.Kernel, context.Context, string, ...string) error                                        = (*iptrestore.Kernel).Supports
	_ func(*iptrestore.Kernel) string                                                                           = (*iptrestore.Kernel).Version
	_ iptrestore.Backend                                                                                        = iptrestore.Legacy
	_ iptrestore.Lock
	_ func(string) (iptrestore.Holder, bool)                                                   = iptrestore.LockHolder
	_ func() string                                                                            = iptrestore.LockPath
	_ iptrestore.Backend                                                                       = iptrestore.NFT
	_ func(string) *iptrestore.Lock                                                            = iptrestore.NewLock
	_ func(*iptrestore.Kernel, iptrestore.Config) (*iptrestore.Writer, error)                  = iptrestore.NewWriter
	_ func(context.Context, iptrestore.Backend, iptrestore.Family) (*iptrestore.Kernel, error) = iptrestore.Open
	_ func(io.Writer, map[iptrestore.Chain][]string, []iptrestore.Jump) error                  = iptrestore.Render
	_ iptrestore.Result
	_ int                   = new(iptrestore.Result).Restores
	_ int                   = new(iptrestore.Result).Chains
	_ map[string]int        = new(iptrestore.Result).Rules
	_ time.Duration         = new(iptrestore.Result).Duration
	_ time.Duration         = new(iptrestore.Result).CPU
	_ time.Duration         = new(iptrestore.Result).LockWait
	_ time.Duration         = new(iptrestore.Result).LockHold
	_ int                   = new(iptrestore.Result).TooLong
	_ time.Time             = new(iptrestore.Result).RetryAt
	_ []iptrestore.Chain    = new(iptrestore.Result).Pinned
	_ func(string) []string = iptrestore.SplitRule
	_ iptrestore.Writer
	_ func(*iptrestore.Writer, context.Context, func()) (iptrestore.Result, error)   = (*iptrestore.Writer).Apply
	_ func(*iptrestore.Writer) time.Duration                                         = (*iptrestore.Writer).Backoff
	_ func(*iptrestore.Writer, context.Context) (iptrestore.Result, error)           = (*iptrestore.Writer).Collect
	_ func(*iptrestore.Writer, context.Context) ([]iptrestore.Drift, error)          = (*iptrestore.Writer).Compare
	_ func(*iptrestore.Writer, iptrestore.Chain) ([]string, bool)                    = (*iptrestore.Writer).Confirmed
	_ func(*iptrestore.Writer, context.Context) error                                = (*iptrestore.Writer).Converge
	_ func(*iptrestore.Writer, iptrestore.Chain)                                     = (*iptrestore.Writer).Delete
	_ func(*iptrestore.Writer) bool                                                  = (*iptrestore.Writer).Dirty
	_ func(*iptrestore.Writer) bool                                                  = (*iptrestore.Writer).HasGarbage
	_ func(*iptrestore.Writer, context.Context) error                                = (*iptrestore.Writer).Load
	_ func(*iptrestore.Writer) time.Time                                             = (*iptrestore.Writer).NotBefore
	_ func(*iptrestore.Writer, context.Context) error                                = (*iptrestore.Writer).RemoveAll
	_ func(*iptrestore.Writer, string) int                                           = (*iptrestore.Writer).RuleCount
	_ func(*iptrestore.Writer, iptrestore.Chain, []string) error                     = (*iptrestore.Writer).Set
	_ func(*iptrestore.Writer, context.Context, map[iptrestore.Chain][]string) error = (*iptrestore.Writer).Try
	_ func(*iptrestore.Writer, iptrestore.Chain) ([]string, bool)                    = (*iptrestore.Writer).Wanted
	_ func(*iptrestore.Writer, context.Context) ([]iptrestore.Drift, error)          = (*iptrestore.Writer).Watch
)

// Package nodeport.
var (
	_ nodeport.Mode = nodeport.AcceptClose
	_ nodeport.BusyPort
	_ nodeport.Port = new(nodeport.BusyPort).Port
	_ error         = new(nodeport.BusyPort).Err
	_ nodeport.Config
	_ nodeport.Mode                      = new(nodeport.Config).Mode
	_ func(port nodeport.Port, hits int) = new(nodeport.Config).OnHit
	_ nodeport.Holder
	_ func(*nodeport.Holder)                = (*nodeport.Holder).Close
	_ func(*nodeport.Holder, nodeport.Port) = (*nodeport.Holder).Listen
	_ func(*nodeport.Holder, nodeport.Port) = (*nodeport.Holder).Pause
	_ func(*nodeport.Holder, nodeport.Port) = (*nodeport.Holder).Release
	_ func(*nodeport.Holder, nodeport.Port) = (*nodeport.Holder).Reserve
	_ func(*nodeport.Holder) nodeport.Stats = (*nodeport.Holder).Stats
	_ nodeport.Mode
	_ func(context.Context, nodeport.Config) (*nodeport.Holder, error) = nodeport.New
	_ nodeport.Mode                                                    = nodeport.Off
	_ func(string) (nodeport.Mode, error)                              = nodeport.ParseMode
	_ nodeport.Port
	_ nodeport.Protocol           = new(nodeport.Port).Protocol
	_ netip.AddrPort              = new(nodeport.Port).Addr
	_ func(*nodeport.Port) string = (*nodeport.Port).String
	_ nodeport.Protocol
	_ nodeport.Mode = nodeport.Reserve
	_ nodeport.Stats
	_ int                 = new(nodeport.Stats).Held
	_ []nodeport.BusyPort = new(nodeport.Stats).Busy
	_ int                 = new(nodeport.Stats).LeftOut
	_ uint64              = new(nodeport.Stats).Hits
	_ []nodeport.Port     = new(nodeport.Stats).RecentHits
	_ nodeport.Protocol   = nodeport.TCP
	_ nodeport.Protocol   = nodeport.UDP
)

// Package proxier.
var (
	_ func(context.Context, iptrestore.Backend) error = proxier.Cleanup
	_ proxier.Config
	_ string                = new(proxier.Config).NodeName
	_ netip.Addr            = new(proxier.Config).BindAddress
	_ iptrestore.Backend    = new(proxier.Config).Backend
	_ string                = new(proxier.Config).DetectLocalMode
	_ []netip.Prefix        = new(proxier.Config).ClusterCIDRs
	_ string                = new(proxier.Config).PodBridgeInterface
	_ string                = new(proxier.Config).PodInterfaceNamePrefix
	_ []string              = new(proxier.Config).NodePortAddresses
	_ bool                  = new(proxier.Config).LocalhostNodePorts
	_ nodeport.Mode         = new(proxier.Config).NodePortHold
	_ bool                  = new(proxier.Config).MasqueradeAll
	_ int                   = new(proxier.Config).MasqueradeBit
	_ bool                  = new(proxier.Config).IgnoreExternalIPs
	_ time.Duration         = new(proxier.Config).SyncPeriod
	_ time.Duration         = new(proxier.Config).MinSyncPeriod
	_ []string              = new(proxier.Config).ProbeServices
	_ time.Duration         = new(proxier.Config).ProbeInterval
	_ int                   = new(proxier.Config).ProbeLimit
	_ metrics.KubeRegistry  = new(proxier.Config).Registry
	_ proxier.EventRecorder = new(proxier.Config).Recorder
	_ proxier.EventRecorder
	_ func(proxier.EventRecorder, runtime.Object, runtime.Object, string, string, string, string, ...any) = (proxier.EventRecorder).Eventf
	_ func(proxier.Config, *proxier.Update, proxier.Query) (proxier.Explanation, error)                   = proxier.ExplainOffline
	_ proxier.Explanation
	_ string   = new(proxier.Explanation).Target
	_ string   = new(proxier.Explanation).Backend
	_          = new(proxier.Explanation).Frontends
	_ []string = new(proxier.Explanation).Suggestions
	_ []string = new(proxier.Explanation).Notes
	_ proxier.Health
	_                                                                 = new(proxier.Health).Families
	_ bool                                                            = new(proxier.Health).NodeEligible
	_ bool                                                            = new(proxier.Health).Ready
	_ func(*proxier.Health) bool                                      = (*proxier.Health).Healthy
	_ func(context.Context, proxier.Config) (*proxier.Proxier, error) = proxier.New
	_ proxier.Proxier
	_ func(*proxier.Proxier, *proxier.Update)                            = (*proxier.Proxier).Apply
	_ func(*proxier.Proxier, proxier.Query) (proxier.Explanation, error) = (*proxier.Proxier).Explain
	_ func(*proxier.Proxier) proxier.Health                              = (*proxier.Proxier).Health
	_ func(*proxier.Proxier, context.Context) error                      = (*proxier.Proxier).Run
	_ func(*proxier.Proxier) []string                                    = (*proxier.Proxier).ServiceNames
	_ func(*proxier.Proxier) proxier.Status                              = (*proxier.Proxier).Status
	_ proxier.Query
	_ string                                                                    = new(proxier.Query).Target
	_ netip.Addr                                                                = new(proxier.Query).From
	_ func(io.Writer, proxier.Config, *proxier.Update, iptrestore.Family) error = proxier.Render
	_ proxier.Status
	_ time.Time = new(proxier.Status).Time
	_ time.Time = new(proxier.Status).Started
	_ string    = new(proxier.Status).Version
	_ string    = new(proxier.Status).Node
	_ bool      = new(proxier.Status).NodeMissing
	_ string    = new(proxier.Status).Backend
	_ bool      = new(proxier.Status).Healthy
	_ bool      = new(proxier.Status).Synced
	_           = new(proxier.Status).Source
	_           = new(proxier.Status).Families
	_           = new(proxier.Status).Lock
	_           = new(proxier.Status).Ports
	_           = new(proxier.Status).Ejected
	_           = new(proxier.Status).Quarantined
	_           = new(proxier.Status).Conflicts
	_           = new(proxier.Status).Repairs
	_           = new(proxier.Status).Degraded
	_           = new(proxier.Status).Leftovers
	_ proxier.Update
	_ func(*proxier.Update, string, string)             = (*proxier.Update).DeleteEndpointSlice
	_ func(*proxier.Update, string, string)             = (*proxier.Update).DeleteService
	_ func(*proxier.Update, *proxier.Update)            = (*proxier.Update).Merge
	_ func(*proxier.Update)                             = (*proxier.Update).ReplaceEndpointSlices
	_ func(*proxier.Update)                             = (*proxier.Update).ReplaceServices
	_ func(*proxier.Update, *discoveryv1.EndpointSlice) = (*proxier.Update).SetEndpointSlice
	_ func(*proxier.Update, *v1.Node)                   = (*proxier.Update).SetNode
	_ func(*proxier.Update, *v1.Service)                = (*proxier.Update).SetService
)
