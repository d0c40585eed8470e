//! When one resource listens, and when it registers. Pure: time is an argument.
//!
//! Only an open `ListAndWatch` stream shows that the kubelet knows a resource. So the plugin
//! registers again unless it has such a stream from the current kubelet, on a socket that still
//! exists.

use std::time::Duration;

use tokio::time::Instant;

use crate::queue::{Backoff, Retries};

/// After the stream or the socket is lost. Even the first try is delayed, because a kubelet that is
/// still cleaning up the old connection would mistake the new one for it.
const AFTER_LOSS: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1), 0.3);
/// The kubelet opens its stream as it accepts, unless it has dropped the registration already.
const STREAM_TIMEOUT: Duration = Duration::from_secs(1);
/// After a stream that lasted this long, the backoff starts over.
const STABLE_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PluginEvent {
    /// `kubelet.sock` is another file than before.
    KubeletStarted,
    KubeletStopped,
    /// The socket could not be made, or is no longer in the folder.
    SocketLost,
    /// Nothing answers on `kubelet.sock`.
    Unreachable,
    /// `Register` failed, or was not answered.
    Refused,
    Accepted,
    /// Streams have numbers, since someone besides the kubelet may be watching.
    StreamOpened(u64),
    StreamEnded(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LifecycleStep {
    /// Serve on a socket with a new name.
    Listen,
    Register,
    /// Drop the socket, its connections and any call to `Register`.
    Close,
    /// Until the next event, or this time.
    Wait(Option<Instant>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LifecyclePhase {
    Closing { listen_at: Instant },
    Closed { listen_at: Instant },
    Serving { register_at: Instant },
    Registering,
    Accepted { give_up_at: Instant },
    Registered { stream: u64, since: Instant },
}

#[derive(Debug)]
pub struct Lifecycle {
    state: LifecyclePhase,
    has_kubelet: bool,
    retries: Retries,
}

impl Lifecycle {
    pub fn new(now: Instant) -> Self {
        Self {
            state: LifecyclePhase::Closed { listen_at: now },
            has_kubelet: false,
            retries: Retries::new(Backoff::RECONNECT),
        }
    }

    pub fn is_registered(&self) -> bool {
        matches!(self.state, LifecyclePhase::Registered { .. })
    }

    /// What to do now. The state advances as if the caller had done it.
    pub fn next(&mut self, now: Instant) -> LifecycleStep {
        let (state, action) = match self.state {
            LifecyclePhase::Closing { listen_at } => {
                (LifecyclePhase::Closed { listen_at }, LifecycleStep::Close)
            }
            LifecyclePhase::Serving { .. } if !self.has_kubelet => {
                return LifecycleStep::Wait(None);
            }
            LifecyclePhase::Closed { listen_at: at }
            | LifecyclePhase::Serving { register_at: at }
            | LifecyclePhase::Accepted { give_up_at: at }
                if now < at =>
            {
                return LifecycleStep::Wait(Some(at));
            }
            LifecyclePhase::Closed { .. } => (
                LifecyclePhase::Serving { register_at: now },
                LifecycleStep::Listen,
            ),
            LifecyclePhase::Serving { .. } | LifecyclePhase::Accepted { .. } => {
                (LifecyclePhase::Registering, LifecycleStep::Register)
            }
            LifecyclePhase::Registering | LifecyclePhase::Registered { .. } => {
                return LifecycleStep::Wait(None);
            }
        };
        self.state = state;
        action
    }

    pub fn handle(&mut self, event: PluginEvent, now: Instant) {
        match event {
            PluginEvent::KubeletStarted => {
                self.has_kubelet = true;
                self.retries.reset();
            }
            PluginEvent::KubeletStopped => self.has_kubelet = false,
            _ => {}
        }
        self.state = match (self.state, event) {
            (LifecyclePhase::Closed { .. }, PluginEvent::KubeletStarted) => {
                LifecyclePhase::Closed { listen_at: now }
            }
            (LifecyclePhase::Serving { .. }, PluginEvent::KubeletStarted) => {
                LifecyclePhase::Serving { register_at: now }
            }
            (LifecyclePhase::Closing { .. } | LifecyclePhase::Closed { .. }, _)
                if event != PluginEvent::KubeletStarted =>
            {
                return;
            }
            // Close the old connection before registering. When an old connection ends, some
            // kubelets drop the newest one instead.
            (_, PluginEvent::KubeletStarted | PluginEvent::SocketLost) => LifecyclePhase::Closing {
                listen_at: self.retry_at(AFTER_LOSS, now),
            },
            // Other kubelets refuse a socket that they take to be connected, so it gets a new name.
            (_, PluginEvent::Refused) => LifecyclePhase::Closing {
                listen_at: self.retry_at(Backoff::RECONNECT, now),
            },
            (_, PluginEvent::Unreachable) => LifecyclePhase::Serving {
                register_at: self.retry_at(Backoff::RECONNECT, now),
            },
            (LifecyclePhase::Registering, PluginEvent::Accepted) => LifecyclePhase::Accepted {
                give_up_at: self.retry_at(Backoff::RECONNECT, now) + STREAM_TIMEOUT,
            },
            (
                LifecyclePhase::Registering | LifecyclePhase::Accepted { .. },
                PluginEvent::StreamOpened(stream),
            ) => LifecyclePhase::Registered { stream, since: now },
            (LifecyclePhase::Registered { stream, .. }, PluginEvent::StreamEnded(ended))
                if ended == stream =>
            {
                LifecyclePhase::Serving {
                    register_at: self.retry_at(AFTER_LOSS, now),
                }
            }
            _ => return,
        };
    }

    fn retry_at(&mut self, backoff: Backoff, now: Instant) -> Instant {
        if matches!(self.state, LifecyclePhase::Registered { since, .. } if now - since >= STABLE_AFTER)
        {
            self.retries.reset();
        }
        now + self.retries.next_delay_by(backoff)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVENTS: [PluginEvent; 10] = [
        PluginEvent::KubeletStarted,
        PluginEvent::KubeletStopped,
        PluginEvent::SocketLost,
        PluginEvent::Unreachable,
        PluginEvent::Refused,
        PluginEvent::Accepted,
        PluginEvent::StreamOpened(0),
        PluginEvent::StreamOpened(1),
        PluginEvent::StreamEnded(0),
        PluginEvent::StreamEnded(1),
    ];

    /// A lifecycle, and what a driver would have made of its actions.
    struct Simulation {
        lifecycle: Lifecycle,
        now: Instant,
        listening: bool,
    }

    impl Simulation {
        fn new() -> Self {
            let now = Instant::now();
            Self {
                lifecycle: Lifecycle::new(now),
                now,
                listening: false,
            }
        }

        fn handle(&mut self, event: PluginEvent) {
            self.lifecycle.handle(event, self.now);
        }

        fn step(&mut self) -> LifecycleStep {
            let action = self.lifecycle.next(self.now);
            match action {
                LifecycleStep::Listen => assert!(!std::mem::replace(&mut self.listening, true)),
                LifecycleStep::Register => assert!(self.listening, "it serves before it registers"),
                LifecycleStep::Close => self.listening = false,
                LifecycleStep::Wait(until) => self.now = until.unwrap_or(self.now),
            }
            action
        }

        /// How long it takes until the next `Register`.
        fn until_register(&mut self) -> Duration {
            let start = self.now;
            assert!((0..5).any(|_| self.step() == LifecycleStep::Register));
            self.now - start
        }
    }

    #[test]
    fn after_any_events_it_registers_with_a_new_kubelet_within_a_second() {
        fastrand::seed(1);
        for _ in 0..2000 {
            let mut run = Simulation::new();
            for _ in 0..fastrand::usize(..40) {
                run.handle(EVENTS[fastrand::usize(..EVENTS.len())]);
                for _ in 0..fastrand::usize(..4) {
                    run.step();
                }
            }
            run.handle(PluginEvent::KubeletStarted);
            assert!(run.until_register() <= Duration::from_secs(1));
        }
    }

    #[test]
    fn no_lasting_fault_makes_it_spin_or_give_up() {
        let ended = [PluginEvent::StreamOpened(0), PluginEvent::StreamEnded(0)];
        let faults: [&[PluginEvent]; 5] = [
            &[PluginEvent::Unreachable],
            &[PluginEvent::Refused],
            &[PluginEvent::Accepted],
            &[PluginEvent::SocketLost],
            &ended,
        ];
        for fault in faults {
            let mut run = Simulation::new();
            run.handle(PluginEvent::KubeletStarted);
            run.until_register();
            for round in 0..100 {
                for &event in fault {
                    run.handle(event);
                }
                let pause = run.until_register().as_secs_f64();
                assert!(round < 6 || (0.5..=6.0).contains(&pause), "{fault:?}");
            }
        }
    }

    #[test]
    fn the_end_of_another_clients_stream_changes_nothing() {
        let mut run = Simulation::new();
        run.handle(PluginEvent::KubeletStarted);
        run.until_register();
        run.handle(PluginEvent::StreamOpened(0));
        run.handle(PluginEvent::StreamOpened(1));
        run.handle(PluginEvent::StreamEnded(1));
        assert_eq!(run.step(), LifecycleStep::Wait(None));
        run.handle(PluginEvent::StreamEnded(0));
        assert!(run.until_register() < Duration::from_millis(200));
    }
}
