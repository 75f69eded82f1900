//! A server being measured, and what the operating system says about it.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::harness::http::{Answer, Caller};
use crate::harness::process::BINARY;
use crate::harness::server::Server;
use crate::harness::{pause, within};
use crate::layout::{Fleet, Probe, Work};

/// Lifts the peer's limit on requests to members, which would otherwise be all that is measured.
pub const UNLIMITED: &str = "--cluster-api-qps=100000 --cluster-api-burst=100000";
/// Linux reports CPU time in hundredths of a second.
const TICK: Duration = Duration::from_millis(10);

/// The value of `--server`.
pub static SERVER: OnceLock<String> = OnceLock::new();

pub fn our_binary() -> &'static str {
    SERVER.get().map_or(BINARY, String::as_str)
}

pub struct Subject {
    pub server: Server,
    /// Calls as the aggregator does.
    pub aggregator: Caller,
    pub is_ours: bool,
}

impl Subject {
    /// Starts ours, or `peer`, and waits until it gives whole answers about every member.
    pub async fn start(fleet: &Fleet, peer: Option<&str>, flags: &str) -> Self {
        let subject = Self::launch(fleet, peer, flags).await;
        subject.until_whole(fleet).await;
        subject
    }

    pub async fn launch(fleet: &Fleet, peer: Option<&str>, flags: &str) -> Self {
        let flags: String = format!("{flags} {}", if peer.is_some() { UNLIMITED } else { "" });
        let server = Server::launch(peer.unwrap_or(our_binary()), &fleet.control_plane, &flags);
        // The largest fleet takes longer than the tests ever wait.
        let status = async || server.get("/readyz").await.code;
        within(Duration::from_secs(420), "the server is ready", 200, status).await;
        let aggregator: Caller = server.caller.with_certificate(&fleet.control_plane.front_proxy);
        Self { server, aggregator, is_ours: peer.is_none() }
    }

    pub async fn until_whole(&self, fleet: &Fleet) {
        let layout = crate::layout::Layout { apps: 1, ..fleet.layout };
        for probe in layout.probes(Work::Usage).iter().take(layout.members.div_ceil(layout.spread))
        {
            while !probe.is_answered_by(&self.ask(probe).await) {
                pause(500).await;
            }
        }
    }

    pub fn name(&self) -> &'static str {
        if self.is_ours { "ours" } else { "peer" }
    }

    pub async fn ask(&self, probe: &Probe) -> Answer {
        self.aggregator.get_with(&probe.path, &headers(probe.is_json)).await
    }

    /// Asks, checks the answer, and returns how long it took to arrive.
    pub async fn time(&self, probe: &Probe) -> Duration {
        let began = Instant::now();
        let answer: Answer = self.ask(probe).await;
        let took: Duration = began.elapsed();
        assert!(
            probe.is_answered_by(&answer),
            "{}: {} {} {:.300}",
            probe.path,
            answer.code,
            answer.warnings(),
            answer.text().escape_debug().to_string()
        );
        took
    }

    pub fn usage(&self) -> Usage {
        Usage(self.server.process.id())
    }
}

impl Drop for Subject {
    /// A build with counters writes them only if it ends by itself.
    fn drop(&mut self) {
        if std::env::var_os("LLVM_PROFILE_FILE").is_some() && !std::thread::panicking() {
            self.server.process.signal("TERM");
            let runtime = tokio::runtime::Handle::current();
            tokio::task::block_in_place(|| runtime.block_on(self.server.process.wait()));
        }
    }
}

/// Of the process with this id.
pub struct Usage(pub u32);

impl Usage {
    fn proc_file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0)
    }

    /// User and system time since it started.
    pub fn cpu(&self) -> Duration {
        let stat: String = std::fs::read_to_string(self.proc_file("stat")).unwrap();
        let after_name = stat.rsplit(')').next().unwrap().split_whitespace();
        TICK * after_name.skip(11).take(2).map(|ticks| ticks.parse::<u32>().unwrap()).sum::<u32>()
    }

    fn mebibytes(&self, key: &str) -> f64 {
        let status: String = std::fs::read_to_string(self.proc_file("status")).unwrap();
        let line: &str = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        line.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn resident(&self) -> f64 {
        self.mebibytes("VmRSS:")
    }

    /// The highest resident memory since the last call.
    pub fn take_peak(&self) -> f64 {
        let peak: f64 = self.mebibytes("VmHWM:");
        std::fs::write(self.proc_file("clear_refs"), "5").unwrap();
        peak
    }
}

/// An ordinary user's identity, so that authorization is on the path.
pub fn headers(is_json: bool) -> [(&'static str, &'static str); 5] {
    [
        (
            "accept",
            if is_json {
                "application/json, */*"
            } else {
                "application/vnd.kubernetes.protobuf, */*"
            },
        ),
        ("accept-encoding", "gzip"),
        ("audit-id", "6f1c2d9e-3b7a-4c58-9e04-a1b2c3d4e5f6"),
        ("x-remote-user", "autoscaler"),
        ("x-remote-group", "system:authenticated"),
    ]
}
