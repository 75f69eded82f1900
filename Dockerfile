FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY benches benches
COPY manifests manifests
COPY scripts/assemble-image scripts/
RUN cargo build --release --locked
RUN strip target/release/fleet-metrics && scripts/assemble-image target/release/fleet-metrics /image

FROM scratch
COPY --from=build /image /
# There is no USER, because Karmada's manifests set none and need port 443. Ours run it as 65532.
ENTRYPOINT ["/bin/fleet-metrics"]
