//! Remembers the control plane's answers for a while, and lets equal questions share one request.
//!
//! moka in place of the two generations costs each query more CPU.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::failure::Failure;

/// The memory is two generations of at most this many entries.
const GENERATION_SIZE: usize = 16_384;
const GENERATION_LENGTH: Duration = Duration::from_secs(180);

/// A SHA-256 digest: of fixed size, and no copy of a token.
pub type ReviewKey = [u8; 32];

/// An answer and how long it may be used, counted from when it was asked for.
pub type Loaded<T> = Result<(T, Duration), Failure>;

struct Known<T> {
    outcome: Result<T, Failure>,
    /// A failure expires as it arrives, so it only reaches those who were already waiting.
    expires: Instant,
}

pub struct Review<T> {
    known: Mutex<Option<Known<T>>>,
    /// Held while the question is being asked.
    asking: tokio::sync::Mutex<()>,
}

impl<T: Clone> Review<T> {
    fn valid_at(&self, time: Instant) -> Option<Result<T, Failure>> {
        self.known
            .lock()
            .as_ref()
            .filter(|known| time < known.expires)
            .map(|known| known.outcome.clone())
    }

    /// An answer that is still good at `time`, from memory or from `load`.
    pub async fn good_at<F: Future<Output = Loaded<T>>>(
        &self,
        time: Instant,
        load: impl FnOnce() -> F,
    ) -> Result<T, Failure> {
        if let Some(outcome) = self.valid_at(time) {
            return outcome;
        }
        let _turn = self.asking.lock().await;
        if let Some(outcome) = self.valid_at(time) {
            return outcome;
        }
        let asked = Instant::now();
        let known: Known<T> = match Box::pin(load()).await {
            Ok((answer, lifetime)) => Known { outcome: Ok(answer), expires: asked + lifetime },
            // A failed renewal does not cut short an answer that is still good.
            Err(failure) if self.valid_at(Instant::now()).is_some() => return Err(failure),
            Err(failure) => Known { outcome: Err(failure), expires: Instant::now() },
        };
        self.known.lock().insert(known).outcome.clone()
    }

    /// Whether the answer ends before `time`, and nobody is asking for the next.
    pub fn needs_renewal(&self, time: Instant) -> bool {
        self.valid_at(time).is_none() && self.asking.try_lock().is_ok()
    }
}

struct Generations<T> {
    young: HashMap<ReviewKey, Arc<Review<T>>>,
    old: HashMap<ReviewKey, Arc<Review<T>>>,
    began: Instant,
}

pub struct ReviewCache<T>(Mutex<Generations<T>>);

impl<T> Default for ReviewCache<T> {
    fn default() -> Self {
        Self(Mutex::new(Generations {
            young: HashMap::default(),
            old: HashMap::default(),
            began: Instant::now(),
        }))
    }
}

impl<T> ReviewCache<T> {
    /// The last answer, and whether it is still good. Unlike [`Self::entry`], it adds nothing.
    pub fn last(&self, key: &ReviewKey) -> Option<(T, bool)>
    where
        T: Clone,
    {
        let Generations { young, old, .. } = &*self.0.lock();
        let known = young.get(key).or_else(|| old.get(key))?.known.lock();
        let Known { outcome, expires } = known.as_ref()?;
        Some((outcome.clone().ok()?, Instant::now() < *expires))
    }

    pub fn entry(&self, key: ReviewKey) -> Arc<Review<T>> {
        let Generations { young, old, began } = &mut *self.0.lock();
        if let Some(entry) = young.get(&key) {
            return entry.clone();
        }
        let fresh = || Arc::new(Review { known: Mutex::new(None), asking: Default::default() });
        let entry: Arc<Review<T>> = old.remove(&key).unwrap_or_else(fresh);
        if young.len() >= GENERATION_SIZE || began.elapsed() > GENERATION_LENGTH {
            (*old, *began) = (std::mem::take(young), Instant::now());
        }
        young.insert(key, entry.clone());
        entry
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::future::join_all;
    use std::cell::Cell;

    #[tokio::test(start_paused = true)]
    async fn equal_questions_share_one_answer_until_it_expires() {
        let (cache, loads) = (ReviewCache::<u32>::default(), Cell::new(0));
        let ask = async |fails: bool| {
            let load = async || {
                loads.set(loads.get() + 1);
                tokio::time::sleep(Duration::from_secs(1)).await;
                if fails {
                    Err(Failure::Timeout)
                } else {
                    Ok((loads.get(), Duration::from_secs(10)))
                }
            };
            cache.entry([0; 32]).good_at(Instant::now(), load).await
        };
        assert_eq!(join_all((0..9).map(|_| ask(true))).await, vec![Err(Failure::Timeout); 9]);
        assert_eq!(join_all((0..9).map(|_| ask(false))).await, vec![Ok(2); 9]);
        assert_eq!(ask(true).await, Ok(2));
        tokio::time::advance(Duration::from_secs(9)).await;
        assert_eq!(ask(true).await, Err(Failure::Timeout), "an expired answer is never a fallback");
    }

    #[test]
    fn a_million_keys_do_not_grow_it() {
        let cache = ReviewCache::<()>::default();
        for number in 0..1_000_000_u32 {
            let mut key: ReviewKey = [0; 32];
            key[..4].copy_from_slice(&number.to_le_bytes());
            cache.entry(key);
        }
        let generations = cache.0.lock();
        assert!(generations.young.len() + generations.old.len() <= 2 * GENERATION_SIZE);
    }
}
