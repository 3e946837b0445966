# Building and `make test` need Go alone. docs/testing.md describes the rest.

export CGO_ENABLED = 0
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
# One package at a time, so that kernel tests do not compete for CPUs. Results are never taken from
# Go's cache, which knows nothing of the kernel or of who ran them.
TEST = go test -p 1 -count=1
# Only the test binaries run as root, so that Go's caches stay the user's own.
TEST_AS_ROOT = TAILOR_TEST_ALL=1 $(TEST) $(if $(SUDO),\
	-exec 'sudo env TAILOR_TEST_ALL=1 "PATH=$(PATH):/usr/sbin" "GOMODCACHE=$(shell go env GOMODCACHE)"')
TAGS = guest,guest_smp,guest_v1,guest_pmu,guest_systemd

.PHONY: build demo test test-all test-race packages lint generate check-generated clean
.NOTPARALLEL:

build:
	go build -o bin/tailor ./cmd/tailor

demo: build
	$(SUDO) bin/tailor demo

test:
	go build ./...
	$(TEST) $(TESTFLAGS) ./...

test-all: packages
	go build ./...
	$(TEST_AS_ROOT) ./...
	go run ./bench/guest

test-race: export CGO_ENABLED = 1
test-race: packages
	go build -race ./...
	$(TEST_AS_ROOT) -race -vet=off ./...

packages:
	@.ci/install-packages

lint:
	go vet -tags $(TAGS) ./...
	golangci-lint run --build-tags $(TAGS) ./...

generate:
	go generate ./bpf/...

check-generated: packages
	.ci/check-generated

clean:
	rm -rf bin
