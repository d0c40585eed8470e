//! Keeps a helper running.
//!
//! NVML lists the GPUs only once, and a call that hangs stays hung, so some changes are seen only
//! by a new helper. But a bad GPU can hang a new helper from the start. So while the old one still
//! reaches some GPUs, the new one runs beside it as a trial, and takes over only if it reaches
//! more.

use std::{cmp::Reverse, future, sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::Instant};

use super::session::{HelperFailure, HelperSession};
use crate::{
    devices::nvidia::nvml::{Helper, HelperSource, protocol::GpuEvent},
    queue::{Backoff, Retries},
};

/// The most helper processes, counting those that were killed and have not ended.
const MAX_HELPERS: usize = 4;
/// The timeout for a helper's first answer. It doubles with each hang in a row, up to eight times
/// this.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_DOUBLINGS: u32 = 3;
const TRIAL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_mins(10), 0.1);

struct RunningHelper {
    helper: Helper,
    session: HelperSession,
}

/// Tries in a row, and when the next is due.
struct RetrySchedule {
    retries: Retries,
    due: Option<Instant>,
}

impl RetrySchedule {
    fn new(backoff: Backoff) -> Self {
        Self {
            retries: Retries::new(backoff),
            due: None,
        }
    }

    fn postpone(&mut self, now: Instant) {
        self.due = Some(now + self.retries.next_delay());
    }

    fn reset(&mut self) {
        self.retries.reset();
        self.due = None;
    }
}

pub struct Supervisor {
    permits: Arc<Semaphore>,
    current: Option<RunningHelper>,
    trial: Option<RunningHelper>,
    starts: RetrySchedule,
    trials: RetrySchedule,
    hangs: u32,
    /// Why the last helper was given up, until another answers.
    pub failure: Option<HelperFailure>,
}

impl Supervisor {
    pub fn new() -> Self {
        Self {
            permits: Arc::new(Semaphore::new(MAX_HELPERS)),
            current: None,
            trial: None,
            starts: RetrySchedule::new(Backoff::RECONNECT),
            trials: RetrySchedule::new(TRIAL_BACKOFF),
            hangs: 0,
            failure: None,
        }
    }

    /// Gives the next helper the longest time for its first answer, and returns that.
    pub fn use_longest_timeout(&mut self) -> Duration {
        self.hangs = MAX_DOUBLINGS;
        self.time_limit()
    }

    fn time_limit(&self) -> Duration {
        OPEN_TIMEOUT * (1 << self.hangs.min(MAX_DOUBLINGS))
    }

    pub fn session(&self) -> Option<&HelperSession> {
        self.current.as_ref().map(|running| &running.session)
    }

    /// Whether NVML works, as opposed to being absent, out of reach or still starting.
    pub fn has_driver(&self) -> bool {
        let has_failed_gpus = |failure: &HelperFailure| match failure {
            HelperFailure::Failed(_) => false,
            // Until the longest timeout has passed, the driver may only be slow.
            HelperFailure::Hung => self.hangs > MAX_DOUBLINGS,
            HelperFailure::GpusLost(_) | HelperFailure::NoGpu => true,
        };
        self.session()
            .is_some_and(|it| it.settled && !it.has_lost_driver())
            || self.failure.as_ref().is_some_and(has_failed_gpus)
    }

    /// Whether a helper may yet find more GPUs.
    pub fn is_searching(&self, now: Instant) -> bool {
        self.trial.is_some()
            || self.trials.due.is_some_and(|due| due <= now)
            || self
                .session()
                .is_some_and(|it| it.awaits_gpu(now, OPEN_TIMEOUT))
    }

    /// Whether every helper has ended, so that none has the driver open.
    pub fn is_closed(&self) -> bool {
        self.permits.available_permits() == MAX_HELPERS
    }

    pub fn stop(&mut self) {
        (self.current, self.trial) = (None, None);
    }

    /// Makes a trial helper due now. Call it when a new helper may find something that the current
    /// one cannot.
    pub fn restart_probing(&mut self, now: Instant) {
        self.trial = None;
        self.starts.reset();
        self.trials.reset();
        self.trials.due = Some(now);
    }

    /// Receives one message. Cancel-safe.
    pub async fn listen(&mut self) -> Option<GpuEvent> {
        async fn receive(running: &mut Option<RunningHelper>) -> Option<GpuEvent> {
            if let Some(running) = running
                && let Some(message) = running.helper.next().await
            {
                return running.session.receive(message, Instant::now());
            }
            future::pending().await
        }
        tokio::select! {
            event = receive(&mut self.current) => event,
            event = receive(&mut self.trial) => event,
        }
    }

    /// Promotes a trial that does better, and drops a helper that has failed. Returns whether the
    /// current one was dropped.
    pub fn check_helpers(&mut self, now: Instant) -> bool {
        let time_limit = self.time_limit();
        for running in self.current.iter_mut().chain(&mut self.trial) {
            running.session.settle(now);
        }
        let is_over = |it: &mut RunningHelper| {
            it.session.settled || it.session.why_replace(now, time_limit).is_some()
        };
        if let Some(trial) = self.trial.take_if(is_over) {
            let score = |it: &HelperSession| (it.samples(now).count(), Reverse(it.missing(now)));
            if trial.session.why_replace(now, time_limit).is_none()
                && Some(score(&trial.session)) > self.session().map(score)
            {
                self.current = Some(trial);
            }
        }
        let Some(session) = self.session() else {
            return false;
        };
        let Some(end) = session.why_replace(now, time_limit) else {
            if session.settled && session.samples(now).next().is_some() {
                (self.failure, self.hangs) = (None, 0);
                // One that crashes soon after each start must not be started in a tight loop.
                if self.starts.due.is_some_and(|due| now - due > OPEN_TIMEOUT) {
                    self.starts.reset();
                }
            }
            return false;
        };
        self.hangs += u32::from(end == HelperFailure::Hung);
        self.failure = Some(end);
        self.current = self.trial.take();
        self.starts.postpone(now);
        true
    }

    /// Starts a helper if one is due. `on_bus` is how many GPUs it should find.
    pub fn ensure_running(&mut self, source: &HelperSource, on_bus: usize, now: Instant) {
        let Some(session) = self.session() else {
            if self.starts.due.is_none_or(|due| due <= now) {
                self.current = self.start(source, now);
                self.trials.reset();
            }
            return;
        };
        if !session.settled || self.trial.is_some() {
            return;
        }
        let answering = session.samples(now).count();
        let falls_short = answering < session.counted().max(on_bus);
        match self.trials.due {
            None if falls_short => self.trials.postpone(now),
            Some(due) if due > now && !falls_short => self.trials.reset(),
            // A trial never takes the last permit, which a replacement for the current helper may
            // need.
            Some(due) if due <= now && self.permits.available_permits() > 1 => {
                self.trial = self.start(source, now);
                self.trials.postpone(now);
            }
            _ => {}
        }
    }

    fn start(&mut self, source: &HelperSource, now: Instant) -> Option<RunningHelper> {
        let Ok(permit) = self.permits.clone().try_acquire_owned() else {
            self.failure = Some(HelperFailure::Failed(format!(
                "{MAX_HELPERS} helpers are stuck in the driver and cannot be killed; reboot the node"
            )));
            return None;
        };
        Some(RunningHelper {
            helper: Helper::start(source, permit),
            session: HelperSession::new(now),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn helpers_that_will_not_die_do_not_pile_up() {
        let mut supervisor = Supervisor::new();
        supervisor.permits.forget_permits(MAX_HELPERS);
        supervisor.ensure_running(&HelperSource::default(), 1, Instant::now());
        assert!(supervisor.session().is_none());
        assert!(
            supervisor
                .failure
                .unwrap()
                .to_string()
                .contains("reboot the node")
        );
    }
}
