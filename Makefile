.PHONY: test bench tools

# The end-to-end tests mostly wait on timers, so more of them can run at once than there are cores.
test: tools
	cargo fmt --all --check
	cargo fetch --locked
	.tools/bin/cargo-deny --locked --log-level error check licenses bans sources
	cargo check --locked
	cargo clippy --locked --all-targets -- -D warnings
	ulimit -n 4096 && cargo test --locked -- --test-threads=4

# Optional: SCENARIOS="paced standard large shapes scraping prometheus agents pressure soak", PEER=/path/to/karmada-metrics-adapter
bench: tools
	ulimit -n 16384 && cargo bench --locked --bench fleet -- $(SCENARIOS) $(if $(PEER),--peer=$(abspath $(PEER)))

tools:
	scripts/install-tools
