# `make build` needs only Go. The other targets install the Debian packages that they lack, and need root.

GO ?= go
PREFIX ?= /usr/local
ARCH ?= $(shell $(GO) env GOHOSTARCH)
# The version is the commit's tag, or else its time and id. Outside a Git checkout, pass VERSION=v1.2.3.
COMMIT := $(shell git rev-parse HEAD 2>/dev/null)
VERSION ?= $(if $(COMMIT),$(shell git describe --exact-match --tags --match 'v[0-9]*' 2>/dev/null || \
	TZ=UTC git log -1 --abbrev=12 --date=format-local:%Y%m%d%H%M%S --format=v0.0.0-%cd-%h)$(shell git diff --quiet HEAD || echo +dirty))
BUILD = $(GO) build -trimpath -buildvcs=false -ldflags '-X main.stampedVersion=$(VERSION) -X main.stampedCommit=$(COMMIT)'
LINT_VERSION := v2.15.0
LINT := bin/golangci-lint-$(LINT_VERSION)
GENERATED := bpf/shunt_bpfel.go bpf/shunt_bpfel.o

# Debian keeps OVS's daemons and iptables outside an ordinary user's PATH.
export PATH := $(PATH):/usr/sbin:/sbin
export SHUNT_BIN := $(CURDIR)/bin/shunt

# The suites compete for processors, and each target is laid out to have them to itself.
.NOTPARALLEL:
.PHONY: build install deb demo bench bench-control bench-programs generate lint clean
.PHONY: test test-unit test-traffic test-neutron test-guest test-stock test-releases soak soak-chaos soak-lab soak-rules soak-guards soak-fuzz soak-guest

build:
	CGO_ENABLED=0 $(BUILD) -o bin/shunt ./cmd/shunt

install: build
	DESTDIR='$(DESTDIR)' PREFIX='$(PREFIX)' packaging/install bin/shunt

# ARCH=arm64 cross-builds. MAINTAINER='Name <address>' fills in that field.
deb: build
	$(if $(filter amd64 arm64,$(ARCH)),,$(error ARCH must be amd64 or arm64, not '$(ARCH)'))
	CGO_ENABLED=0 GOARCH=$(ARCH) $(BUILD) -o bin/$(ARCH)/shunt ./cmd/shunt
	packaging/deb/build bin/$(ARCH)/shunt $(ARCH) bin

demo: build
	scripts/install-packages lab
	bin/shunt demo

# ONLY=NAME,... chooses workloads, and KERNEL=6.12 the other guest kernel.
bench: build
	scripts/install-packages lab guest
	scripts/bench bin/shunt $(ONLY) >bin/bench.json.new
	mv bin/bench.json.new bin/bench.json
	@cat bin/bench.json

bench-programs:
	$(GO) test -run '^$$' -bench 'Programs|Connections' -benchtime 200000x ./loader

bench-control: build
	scripts/install-packages lab test
	$(TEST_RELEASE) -tags e2e -run '^$$' -bench AgainstStock -benchtime 1x -timeout 0 ./test/neutron -results $(CURDIR)/bin/bench-control.json
	$(GO) test -tags e2e -run '^$$' -bench Scale -benchtime 1x -timeout 0 ./test/scale -results $(CURDIR)/bin/bench-scale.json
	@cat bin/bench-control.json bin/bench-scale.json

generate:
	scripts/install-packages bpf
	$(GO) generate ./...

# Generating runs clang with -Wall -Wextra -Werror.
lint: $(LINT)
	sha256sum $(GENERATED) >bin/generated.sum
	$(MAKE) generate
	@sha256sum --quiet --check bin/generated.sum || { echo 'generated files were out of date; commit the new ones' >&2; exit 1; }
	$(GO) mod tidy -diff
	$(LINT) run
	$(LINT) run --build-tags guest ./loader ./test/...

$(LINT):
	GOBIN=$(CURDIR)/bin $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv bin/golangci-lint $@

# The labs on this machine mostly wait, so they take the place of one guest until they are done.
test: test-unit build
	scripts/install-packages guest bootstrap
	BESIDE='make --old-file=build test-traffic test-neutron' scripts/guest-suite $(call suite,guest-brief)

# Includes the tests of the eBPF programs, through BPF_PROG_TEST_RUN.
test-unit:
	scripts/install-packages lab test
	$(GO) test -race -count=1 ./...

# A test's package and build tags choose its suite; test/suites has the rules.
suite = $$($(GO) run ./test/suites $(1))

# Most of the time goes to one package, and the others fit in beside it.
test-traffic: build
	scripts/install-packages lab test
	$(GO) test -count=1 -p 2 -timeout 30m $(call suite,traffic)

# What needs Neutron runs on a Debian of its own. RELEASE=zed, 2026.1 or newest chooses another.
RELEASE ?= 2025.1
TEST_RELEASE = scripts/release $(RELEASE) go test

test-neutron: build
	$(TEST_RELEASE) -count=1 -timeout 45m $(call suite,neutron)

# These take long, and the stock agents' own races can fail them.
test-stock: build
	$(TEST_RELEASE) -count=1 -timeout 45m $(call suite,stock)

# Each part goes on after another has failed. The kernels are those of Debian 12, Debian 13 and unstable.
test-releases:
	$(MAKE) --keep-going $(addprefix test-release-,zed 2025.1 2026.1 newest) $(addprefix test-fwaas-,2026.1 newest) \
		$(addprefix test-kernel-,zed 2025.1 newest)

test-release-%: build
	scripts/release $* go test -count=1 -timeout 45m $(call suite,neutron)
	scripts/release $* go test -count=1 -timeout 60m $(call suite,releases)

# Debian has no firewall plugin for the earlier releases.
test-fwaas-%: build
	scripts/release $* go test -count=1 -timeout 45m $(call suite,fwaas)

test-kernel-%: build
	scripts/release $* scripts/guest-suite $(call suite,guest)

# KERNEL=6.12 chooses the other guest kernel.
test-guest: build
	scripts/install-packages lab test guest
	scripts/guest-suite $(call suite,guest)

# SOAK=10m is how long the chaos lasts. The other parts take about an hour.
soak: soak-chaos soak-lab soak-rules soak-guards soak-fuzz soak-guest

soak-chaos: build
	$(TEST_RELEASE) -count=1 -v -timeout 0 $(call suite,chaos)

soak-lab: build
	scripts/install-packages lab test
	$(TEST_RELEASE) -count=1 -p 1 -timeout 60m $(call suite,lab)
	$(GO) test -tags e2e -count=1 -run '^TestFastPathEqualsSlowPath$$' ./test/traffic -equal.seed 2 -equal.seeds 8 -equal.rounds 2

soak-rules:
	$(GO) test -count=1 -v -run '^TestTheProgramsAgreeWithTheEvaluator$$' ./loader -pairs 1000000

soak-guards:
	scripts/install-packages bpf
	$(GO) test -count=1 -timeout 45m $(call suite,guards)

soak-fuzz:
	scripts/fuzz

# The last release, from which a node is upgraded and to which it is rolled back.
RELEASED := 488e6686fd455ad1501a21c6ee3bec2aa667387e
bin/shunt-released: Makefile
	source=$$(mktemp -d) && trap 'rm -rf "$$source"' EXIT && git archive $(RELEASED) | tar -xC "$$source" && \
		CGO_ENABLED=0 $(GO) build -C "$$source" -trimpath -buildvcs=false -o '$(CURDIR)/$@' ./cmd/shunt

soak-guest: build bin/shunt-released
	scripts/install-packages lab test guest
	scripts/guest-suite $(call suite,guest-long)
	$(TEST_RELEASE) -count=1 -timeout 60m $(call suite,guest-neutron)

clean:
	rm -rf bin
