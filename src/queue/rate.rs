//! A token bucket.

use std::{num::NonZeroU32, time::Duration};

use governor::{
    Quota,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use tokio::{sync::Mutex, time::Instant};

/// Lets governor follow tokio's time, which tests can pause.
struct TokioClock(Instant);

impl Clock for TokioClock {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}

/// Hands out tokens at a steady rate, first come first served. Up to a second's worth is saved up.
pub struct RateLimiter {
    bucket: Option<
        governor::RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<Duration>>,
    >,
    /// Governor does not queue those who wait. Tokio's mutex does.
    line: Mutex<()>,
}

impl RateLimiter {
    /// 0 is no limit.
    pub fn per_second(tokens: u32) -> Self {
        // Governor counts in nanoseconds a token, and divides by that.
        let bucket = NonZeroU32::new(tokens.min(1_000_000)).map(|tokens| {
            governor::RateLimiter::direct_with_clock(
                Quota::per_second(tokens),
                TokioClock(Instant::now()),
            )
        });
        Self {
            bucket,
            line: Mutex::new(()),
        }
    }

    /// Waits for a token. Giving up the wait spends none.
    pub async fn take(&self) {
        let Some(bucket) = &self.bucket else { return };
        let _first_in_line = self.line.lock().await;
        while let Err(empty) = bucket.check() {
            tokio::time::sleep(empty.wait_time_from(bucket.clock().now())).await;
        }
    }

    /// Takes a token if one is there now.
    pub fn try_take(&self) -> bool {
        self.bucket
            .as_ref()
            .is_none_or(|bucket| bucket.check().is_ok())
    }
}
