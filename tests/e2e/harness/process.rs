//! Child processes, their files and their ports.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::{NamedTempFile, TempDir};

pub const BINARY: &str = env!("CARGO_BIN_EXE_fleet-metrics");

pub fn tool(name: &str) -> PathBuf {
    let path: PathBuf = Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools/bin").join(name);
    assert!(path.exists(), "{name} is missing: run `make tools`");
    path
}

/// A port below the range from which the system hands out its own, so that it stays free.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidates = std::iter::repeat_with(|| {
        20_000 + (std::process::id() * 997 + NEXT.fetch_add(1, Ordering::Relaxed)) % 12_000
    });
    candidates
        .map(|port| port as u16)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// A temporary folder.
pub struct Folder(TempDir);

impl Default for Folder {
    fn default() -> Self {
        Self(TempDir::new().unwrap())
    }
}

impl Folder {
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Replaces a file in one step, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path("draft"), content).unwrap();
        std::fs::rename(self.path("draft"), self.path(name)).unwrap();
        self.path(name)
    }
}

/// A child that is killed when this is dropped. If a test fails, the end of its output is shown.
pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || output.as_file().try_clone().unwrap();
        let child: Child =
            command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn().unwrap();
        Self { child, output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.output.path()).unwrap()).into_owned()
    }

    pub async fn logs(&self, text: &str) {
        super::eventually(&format!("the log says {text:?}"), true, async || {
            self.log().contains(text)
        })
        .await;
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", self.id())])
                .status()
                .unwrap()
                .success()
        );
    }

    pub async fn wait(&mut self) -> ExitStatus {
        super::eventually("the process ends", true, async || {
            self.child.try_wait().unwrap().is_some()
        })
        .await;
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log: String = self.log();
            let tail: Vec<&str> = log.lines().rev().take(8).collect();
            eprintln!("--- process {}", self.id());
            tail.iter().rev().for_each(|line| eprintln!("{line:.400}"));
        }
    }
}

/// Runs a command to its end. Either way the text is all that it printed.
pub async fn run(command: &mut Command) -> Result<String, String> {
    let mut process = Process::start(command);
    if process.wait().await.success() { Ok(process.log()) } else { Err(process.log()) }
}

/// Runs our binary, and returns its exit code and all that it printed.
pub async fn fleet_metrics(arguments: &str) -> (i32, String) {
    let mut process = Process::start(Command::new(BINARY).args(arguments.split_whitespace()));
    (process.wait().await.code().unwrap(), squeeze(&process.log()))
}

/// Runs kubectl with an empty cache, and with runs of blanks in its output reduced to one.
pub async fn kubectl(kubeconfig: &str, arguments: &str) -> Result<String, String> {
    let cache = Folder::default();
    let mut command = Command::new(tool("kubectl"));
    command
        .args(["--kubeconfig", kubeconfig, "--cache-dir", &cache.path("")])
        .args(arguments.split_whitespace());
    run(&mut command).await.map(|text| squeeze(&text))
}

pub fn squeeze(text: &str) -> String {
    text.lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect::<Vec<_>>()
        .join("\n")
}
