//! How long to wait before trying again.

use std::time::Duration;

/// Delays that double up to a cap, with jitter so that clients which failed together do not come
/// back together.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    jitter: f64,
}

impl Backoff {
    /// The backoff for reconnecting to a server that is unreachable.
    pub const RECONNECT: Self = Self::new(Duration::from_millis(100), Duration::from_secs(5), 0.6);

    /// A delay is off its nominal value by up to the fraction `jitter`, and never above `cap`.
    pub const fn new(first: Duration, cap: Duration, jitter: f64) -> Self {
        assert!(0.0 <= jitter && jitter < 1.0);
        Self { first, cap, jitter }
    }

    /// Returns the delay after a failure that followed `earlier` other consecutive failures.
    pub fn delay(&self, earlier: u32) -> Duration {
        // Capping before the jitter keeps the delays spread out once they have stopped growing.
        let ceiling = self.cap.div_f64(1.0 + self.jitter);
        let nominal = self
            .first
            .saturating_mul(2_u32.saturating_pow(earlier))
            .min(ceiling);
        nominal
            .mul_f64(1.0 + self.jitter * (2.0 * fastrand::f64() - 1.0))
            .min(self.cap)
    }
}

/// Counts the failures in a row, so that each is followed by a longer wait than the last.
#[derive(Clone, Copy, Debug)]
pub struct Retries {
    backoff: Backoff,
    failures: u32,
}

impl Retries {
    pub const fn new(backoff: Backoff) -> Self {
        Self {
            backoff,
            failures: 0,
        }
    }

    /// Counts a failure, and sleeps until it is time to try again.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Counts a failure, and returns how long to wait before the next try.
    pub fn next_delay(&mut self) -> Duration {
        self.next_delay_by(self.backoff)
    }

    /// As [`Self::next_delay`], for a kind of failure that has a backoff of its own.
    pub fn next_delay_by(&mut self, backoff: Backoff) -> Duration {
        let delay = backoff.delay(self.failures);
        self.failures = self.failures.saturating_add(1);
        delay
    }

    /// Starts over with the shortest delay, as after a success.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_stay_spread_out_and_under_the_cap_after_many_failures() {
        fastrand::seed(1);
        for earlier in [10, 31, 32, u32::MAX] {
            let delays: Vec<_> = (0..200)
                .map(|_| Backoff::RECONNECT.delay(earlier))
                .collect();
            assert!(
                delays
                    .iter()
                    .all(|delay| (1.0..=5.0).contains(&delay.as_secs_f64()))
            );
            assert!(delays.iter().any(|delay| delay.as_secs_f64() < 2.0));
            assert!(delays.iter().any(|delay| delay.as_secs_f64() > 4.0));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn retries_wait_longer_each_time_until_they_are_reset() {
        let second = Duration::from_secs(1);
        let mut retries = Retries::new(Backoff::new(second, 60 * second, 0.0));
        let start = tokio::time::Instant::now();
        retries.wait().await;
        retries.wait().await;
        assert_eq!(start.elapsed(), 3 * second);
        retries.reset();
        assert_eq!(retries.next_delay(), second);
    }
}
