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

/// Hands out tokens at a steady rate, first come first served. The burst is one second's worth.
pub struct RateLimiter {
    bucket: Option<
        governor::RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<Duration>>,
    >,
    /// Makes waiting fair: governor does not queue its callers, but tokio's mutex does.
    waiters: Mutex<()>,
}

impl RateLimiter {
    /// Creates a limiter of `tokens` a second, where 0 means no limit.
    pub fn per_second(tokens: u32) -> Self {
        // Governor divides by the nanoseconds per token, so the rate is capped to keep that above
        // 0.
        let bucket = NonZeroU32::new(tokens.min(1_000_000)).map(|tokens| {
            governor::RateLimiter::direct_with_clock(
                Quota::per_second(tokens),
                TokioClock(Instant::now()),
            )
        });
        Self {
            bucket,
            waiters: Mutex::new(()),
        }
    }

    /// Waits for a token. Dropping the future consumes none.
    pub async fn take(&self) {
        let Some(bucket) = &self.bucket else { return };
        let _first_waiter = self.waiters.lock().await;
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
