//! Loads settings from files, and again whenever one of those files changes.
//!
//! Contents are polled, because file watches miss the symlink swap of a mounted Secret.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::sync::watch;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILE_BYTES: u64 = 32 << 20;

/// Reads files and remembers what it saw, so that a later change can be noticed.
#[derive(Debug, Default)]
pub struct Files {
    seen: Vec<(PathBuf, Option<Vec<u8>>)>,
}

impl Files {
    pub fn read(&mut self, path: &Path) -> anyhow::Result<Vec<u8>> {
        let content = read_bounded(path);
        if !self.seen.iter().any(|(known, _)| known == path) {
            self.seen.push((path.to_owned(), content.as_ref().ok().cloned()));
        }
        content.with_context(|| format!("cannot read {}", path.display()))
    }

    fn have_changed(&self) -> bool {
        self.seen.iter().any(|(path, content)| read_bounded(path).ok() != *content)
    }
}

fn read_bounded(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut content: Vec<u8> = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)?;
    if content.len() as u64 > MAX_FILE_BYTES {
        bail!("it is larger than {} MiB", MAX_FILE_BYTES >> 20);
    }
    Ok(content)
}

/// Runs `load` now, and again after each change for as long as a receiver lives. Only the first
/// failure is returned; a later one is logged, and the last good value stays.
pub fn follow<T: Send + Sync + 'static>(
    what: &'static str,
    load: impl Fn(&mut Files) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<watch::Receiver<T>> {
    let mut files = Files::default();
    let (sender, receiver) = watch::channel(load(&mut files)?);
    // A pipe gives its content once, so only regular files are followed.
    files.seen.retain(|(path, content)| content.is_none() || path.is_file());
    // A thread of its own keeps a stalled disk away from the request workers.
    std::thread::Builder::new().name("reload".to_owned()).spawn(move || {
        while !sender.is_closed() && !files.seen.is_empty() {
            std::thread::sleep(POLL_INTERVAL);
            if !files.have_changed() {
                continue;
            }
            files = Files::default();
            match load(&mut files) {
                Ok(value) => {
                    sender.send_replace(value);
                    tracing::info!("reloaded {what}");
                }
                Err(error) => tracing::warn!("keeping the last good {what}: {error:#}"),
            }
        }
    })?;
    Ok(receiver)
}
