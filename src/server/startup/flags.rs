//! The server's flags. Those that karmada-metrics-adapter also has keep its names and defaults.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::inventories::{InventoryFlags, parse_namespace};
use crate::logging::LoggingFlags;
use crate::member::context::Settings;
use crate::model::duration::parse_duration;
use crate::server::auth::trust::{ProxyNames, TrustSettings};
use crate::source::scrape::{CurrentConfig, ScrapeSettings};
use crate::switch::Switch;

#[derive(Clone, Debug, Args)]
pub struct ServeFlags {
    /// The kubeconfig of the control plane [default: the pod's service account, unless members come from kubeconfigs]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The config file, with rules, Prometheus queries and pods to scrape; reread when it changes
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The memory for caches and members' replies, such as 512Mi [default: half the container's limit, or 1Gi]
    #[arg(long, value_name = "BYTES", value_parser = super::memory::parse)]
    pub memory_limit: Option<usize>,
    /// The control plane's namespace for the ConfigMap that the replicas share
    #[arg(long, value_name = "NS", default_value = "kube-system", value_parser = parse_namespace)]
    pub checkpoint_namespace: String,
    #[command(flatten)]
    pub members: MemberFlags,
    #[command(flatten)]
    pub inventories: InventoryFlags,
    #[command(flatten)]
    pub serving: ServingFlags,
    #[command(flatten)]
    pub trust: TrustFlags,
    #[command(flatten)]
    pub reviews: ReviewFlags,
    #[command(flatten)]
    pub logging: LoggingFlags,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Members")]
pub struct MemberFlags {
    /// Make each context of kubectl's kubeconfig a member; reread when it changes
    #[arg(long, switch(false))]
    pub all_contexts: bool,
    /// Make each context of this file a member; repeatable, and reread when it changes
    #[arg(long, value_name = "FILE")]
    pub member_kubeconfig: Vec<PathBuf>,
    /// How long a healthy member's data is cached; 0 asks the members every time
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    pub max_age: Duration,
    /// How long a failing member's last data is used, with a warning
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    pub max_stale: Duration,
    /// How long a member that cannot be read is estimated [default: while it fails; 15m if it is not Ready]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub max_hold: Option<Duration>,
    /// The longest that a query waits for a member
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_timeout)]
    pub member_timeout: Duration,
    /// Requests a second to each member; 0 or less lifts the limit
    #[arg(long, value_name = "RATE", default_value_t = 40.0, allow_negative_numbers = true, value_parser = parse_rate)]
    cluster_api_qps: f64,
    /// Requests to each member that may be sent at once
    #[arg(long, value_name = "COUNT", default_value_t = 60)]
    cluster_api_burst: u32,
    /// Read a member through its `fleet-metrics agent`, when one connects
    #[arg(long, switch(false))]
    pub accept_agents: bool,
    /// Scrape the kubelets of members that have no metrics.k8s.io
    #[arg(long, switch(false))]
    pub scrape_kubelets: bool,
    /// With --scrape-kubelets, turn ready only once CPU rates are known [default: true in a pod]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    pub warm_up: Option<bool>,
    /// Scrape pods annotated prometheus.io/scrape for the custom metrics that no other source has
    #[arg(long, switch(false))]
    pub scrape_pods: bool,
    /// How often a pod or node is scraped while it is being asked about
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_interval)]
    pub scrape_interval: Duration,
    #[arg(skip)]
    pub prefers_prometheus: bool,
}

impl MemberFlags {
    pub fn settings(&self) -> Settings {
        Settings {
            max_age: self.max_age,
            max_stale: self.max_stale,
            max_hold: self.max_hold,
            member_timeout: self.member_timeout,
            qps: self.cluster_api_qps,
            burst: self.cluster_api_burst,
        }
    }

    pub fn scraping(&self, config: CurrentConfig) -> ScrapeSettings {
        let (kubelets, pods) = (self.scrape_kubelets, self.scrape_pods);
        ScrapeSettings { kubelets, pods, interval: self.scrape_interval, config }
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Serving")]
pub struct ServingFlags {
    /// The address to listen on [default: all; standalone: 127.0.0.1]
    #[arg(long, value_name = "IP")]
    pub bind_address: Option<IpAddr>,
    /// The port to listen on [default: 443; standalone: any free one]
    #[arg(long, value_name = "PORT")]
    pub secure_port: Option<u16>,
    /// HOST:PORT for our own metrics, in plain HTTP; 0 turns it off [default: :8080; standalone: 0]
    #[arg(long, value_name = "ADDRESS")]
    pub metrics_bind_address: Option<String>,
    /// The serving certificate; reread when it changes [default: self-signed]
    #[arg(long, value_name = "FILE", requires = "tls_private_key_file")]
    pub tls_cert_file: Option<PathBuf>,
    /// The private key of the serving certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    pub tls_private_key_file: Option<PathBuf>,
    /// Without --tls-cert-file, use apiserver.crt and apiserver.key from here if they exist
    #[arg(long, value_name = "DIR", default_value = "apiserver.local.config/certificates")]
    pub cert_dir: PathBuf,
    /// The oldest TLS version; nothing older than 1.2 is ever spoken
    #[arg(long, value_name = "VERSION", default_value = "VersionTLS12", value_parser = ["VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"])]
    pub tls_min_version: String,
    /// The TLS 1.2 cipher suites to allow, by IANA name
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub tls_cipher_suites: Vec<String>,
    /// The key exchange groups to allow, by IANA number
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',')]
    pub tls_curve_preferences: Vec<u16>,
    /// Offer only HTTP/1.1
    #[arg(long, switch(false))]
    pub disable_http2_serving: bool,
    /// The most HTTP/2 streams on one connection; 0 means the default
    #[arg(long, value_name = "COUNT", default_value_t = 1000)]
    pub http2_max_streams_per_connection: u32,
    /// Let other processes bind the same port
    #[arg(long, switch(false))]
    pub permit_port_sharing: bool,
    /// The most requests at once; past it, the busiest caller gets 429 first
    #[arg(long, value_name = "COUNT", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_requests_inflight: u32,
    /// How long to keep serving after SIGTERM, while endpoints update [default: 3s; standalone: 0s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub shutdown_delay_duration: Option<Duration>,
    /// Where standalone mode writes the kubeconfig for kubectl
    #[arg(long, value_name = "FILE", default_value = "fleet-metrics.kubeconfig")]
    pub write_kubeconfig: PathBuf,
}

/// The flags about trust. Their names are those of every Kubernetes API server.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Authentication")]
pub struct TrustFlags {
    /// CA of client certificates [default: the control plane's]
    #[arg(long, value_name = "FILE")]
    pub client_ca_file: Option<PathBuf>,
    /// CA of the front proxy; with it, the other --requestheader flags replace the control plane's settings
    #[arg(long, value_name = "FILE")]
    pub requestheader_client_ca_file: Option<PathBuf>,
    /// Common names that the front proxy may have [default: any]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub requestheader_allowed_names: Vec<String>,
    /// Headers that carry the user's name
    #[arg(long, value_name = "HEADERS", value_delimiter = ',', default_value = "x-remote-user")]
    requestheader_username_headers: Vec<String>,
    /// Headers that carry the user's UID
    #[arg(long, value_name = "HEADERS", value_delimiter = ',')]
    requestheader_uid_headers: Vec<String>,
    /// Headers that carry the user's groups
    #[arg(long, value_name = "HEADERS", value_delimiter = ',', default_value = "x-remote-group")]
    requestheader_group_headers: Vec<String>,
    /// Prefixes of the headers that carry extra attributes
    #[arg(long, value_name = "PREFIXES", value_delimiter = ',', default_value = "x-remote-extra-")]
    requestheader_extra_headers_prefix: Vec<String>,
    /// Do not read the control plane's authentication ConfigMap
    #[arg(long, switch(false))]
    authentication_skip_lookup: bool,
    /// Start even if the authentication ConfigMap cannot be read
    #[arg(long, switch(false))]
    authentication_tolerate_lookup_failure: bool,
}

impl TrustFlags {
    pub fn settings(&self) -> TrustSettings {
        TrustSettings {
            client_ca_file: self.client_ca_file.clone(),
            front_proxy_ca_file: self.requestheader_client_ca_file.clone(),
            front_proxy: ProxyNames {
                allowed_names: self.requestheader_allowed_names.clone(),
                username_headers: self.requestheader_username_headers.clone(),
                uid_headers: self.requestheader_uid_headers.clone(),
                group_headers: self.requestheader_group_headers.clone(),
                extra_prefixes: self.requestheader_extra_headers_prefix.clone(),
            },
            skips_lookup: self.authentication_skip_lookup,
            tolerates_lookup_failure: self.authentication_tolerate_lookup_failure,
        }
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Delegated reviews")]
pub struct ReviewFlags {
    /// The server for TokenReviews and the authentication ConfigMap [default: --kubeconfig]
    #[arg(long, value_name = "FILE")]
    pub authentication_kubeconfig: Option<PathBuf>,
    /// The server for SubjectAccessReviews [default: --kubeconfig]
    #[arg(long, value_name = "FILE")]
    pub authorization_kubeconfig: Option<PathBuf>,
    /// How long a token's review is remembered
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    pub authentication_token_webhook_cache_ttl: Duration,
    /// How long a permission is remembered
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    pub authorization_webhook_cache_authorized_ttl: Duration,
    /// How long a refusal is remembered
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    pub authorization_webhook_cache_unauthorized_ttl: Duration,
    /// Non-resource paths that anyone may read; a trailing * makes a prefix
    #[arg(
        long,
        value_name = "PATHS",
        value_delimiter = ',',
        default_value = "/healthz,/readyz,/livez"
    )]
    pub authorization_always_allow_paths: Vec<String>,
}

pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    parse_between(text, "10ms", "60s")
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    parse_between(text, "1s", "10m")
}

fn parse_between(text: &str, shortest: &str, longest: &str) -> Result<Duration, String> {
    let (duration, allowed) =
        (parse_duration(text)?, parse_duration(shortest)?..=parse_duration(longest)?);
    allowed
        .contains(&duration)
        .then_some(duration)
        .ok_or_else(|| format!("must be between {shortest} and {longest}"))
}

fn parse_rate(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite())
        .ok_or_else(|| "expected a number".to_owned())
}
