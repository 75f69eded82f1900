.PHONY: test test-node image bench tools

# The end-to-end tests mostly wait on timers, so more of them can run at once than there are cores.
test: tools
	cargo fmt --all --check
	.tools/bin/actionlint
	cargo fetch --locked
	.tools/bin/cargo-deny --locked --log-level error check licenses bans sources
	cargo check --locked
	cargo clippy --locked --all-targets -- -D warnings
	cp Cargo.lock .fuzz/ && cargo check --manifest-path .fuzz/Cargo.toml --no-default-features --target-dir target
	ulimit -n 4096 && cargo test --locked -- --test-threads=4

RELEASE := target/guided/fleet-metrics

$(RELEASE): Cargo.toml Cargo.lock scripts/build-release $(shell find src manifests -type f) | tools
	scripts/build-release $@

image: $(RELEASE)
	scripts/build-image $(RELEASE) target/fleet-metrics-image.tar

# Needs root, so it is no part of `test`.
test-node: tools
	tests/node/run --check
	$(MAKE) image
	tests/node/run $(RELEASE) target/fleet-metrics-image.tar

# Optional: SCENARIOS="paced sizes reaction standard totals large largest shapes scraping prometheus agents pressure soak", PEER=/path/to/karmada-metrics-adapter
bench: $(RELEASE)
	ulimit -n 16384 && cargo bench --locked --bench fleet -- $(SCENARIOS) --server=$(abspath $(RELEASE)) $(if $(PEER),--peer=$(abspath $(PEER)))

tools:
	scripts/install-tools
