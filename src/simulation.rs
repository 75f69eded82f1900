//! Deterministic simulations of the real controller, watches, caches and queries, under a paused clock.

mod api_server;
mod cache;
mod closed_loop;
mod plant;
mod replica;
mod stories;
mod watchdog;

use std::sync::Arc;

use crate::member::Member;
use crate::member::api_client::ApiClient;
use crate::member::context::{Context, Settings};

/// One whose indexes are left to the test.
pub fn idle_member(name: &str) -> Arc<Member> {
    let context = Arc::new(Context::new(name, Settings::USUAL, &Arc::default()));
    let server = Arc::new(api_server::FakeApiServer::default());
    Member::new(ApiClient { context, server }, Default::default())
}

/// The results for that many seeds, or for the one that `SEED` names.
fn for_each_seed<T: Send>(seeds: u64, run: impl Fn(u64) -> T + Sync) -> Vec<T> {
    if let Ok(seed) = std::env::var("SEED") {
        return vec![run(seed.parse().unwrap())];
    }
    let half =
        |parity: u64| (0..seeds / 2).map(|number| run(2 * number + parity)).collect::<Vec<T>>();
    std::thread::scope(|scope| {
        let (odd, mut all) = (scope.spawn(|| half(1)), half(0));
        all.extend(odd.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        all
    })
}
