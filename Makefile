# The version comes from the newest v* tag; without one it is v0.0.0-dev+COMMIT.
COMMIT  := $(or $(shell git rev-parse --short=12 HEAD 2>/dev/null),unknown)
VERSION ?= $(or $(shell git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null),v0.0.0-dev+$(COMMIT))
DATE    := $(or $(shell TZ=UTC git log -1 --format=%cd --date=format-local:%FT%TZ 2>/dev/null),1970-01-01T00:00:00Z)
GO_LDFLAGS := -s -w -X main.version=$(VERSION) -X main.commit=$(COMMIT)
GO_BUILD   := CGO_ENABLED=0 GOOS=linux go build -ldflags '$(GO_LDFLAGS)'

PREFIX ?= /usr/local
IMAGE  ?= sluice:dev
ARCH   ?= amd64

.PHONY: build plugin manifests install test demo scale failover chaos lint image dist e2e-kind test-kernels test-neighbours clean help

build: ## Build the static binary bin/sluice
	$(GO_BUILD) -o bin/sluice ./cmd/sluice

plugin: ## Build the kubectl plugin bin/kubectl-sluice, for this machine
	CGO_ENABLED=0 go build -ldflags '$(GO_LDFLAGS)' -o bin/kubectl-sluice ./cmd/kubectl-sluice

manifests: ## Render cluster/standalone from the chart
	PATH="$$(hack/deps.sh helm):$$PATH" hack/manifests.sh

# With a binary already built, "sudo make install" needs no Go on root's PATH.
install: $(if $(shell command -v go),build) ## Install it in PREFIX/bin (default /usr/local)
	install -D -m 0755 bin/sluice '$(DESTDIR)$(PREFIX)/bin/sluice'

test: ## Run the unit and end-to-end tests
	hack/test.sh $(ARGS)

demo: build ## Show Sluice at work in throw-away namespaces
	hack/demo.sh

scale: build ## Measure against upstream kube-proxy (options in ARGS)
	hack/scale.sh $(ARGS)

failover: build ## Measure failover against kube-proxy and HAProxy (options in ARGS)
	hack/deps.sh iptables tools haproxy
	KUBEBUILDER_ASSETS=$$(hack/deps.sh apiserver) CGO_ENABLED=0 go run ./test/failover $(ARGS)

chaos: build ## Run churn and faults under traffic (options in ARGS)
	hack/chaos.sh $(ARGS)

lint: ## Run go vet and golangci-lint on all code
	hack/lint.sh

image: ## Build the container image (IMAGE, ARCH, BASE)
	GOARCH=$(ARCH) $(GO_BUILD) -o bin/linux-$(ARCH)/sluice ./cmd/sluice
	hack/image.sh '$(IMAGE)' '$(ARCH)' '$(VERSION)' '$(BASE)'

dist: ## Build the archives, SBOMs, chart and checksums of a release in dist/
	rm -rf dist
	hack/dist.sh dist '$(VERSION)' '$(DATE)' -trimpath -ldflags '$(GO_LDFLAGS)'

e2e-kind: build plugin ## Swap Sluice in and out of a real kind cluster (KEEP=1 leaves it up)
	hack/e2e-kind.sh $(ARGS)

test-kernels: build ## Steer packets on Linux 5.10, 6.1 and 6.12 under qemu (KERNELS, ARGS)
	hack/test-kernels.sh $(ARGS)

test-neighbours: build ## Run beside older Kubernetes, network plugins and firewalls (PARTS, ARGS)
	hack/test-neighbours.sh $(ARGS)

clean: ## Remove what the targets above built
	rm -rf bin dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
