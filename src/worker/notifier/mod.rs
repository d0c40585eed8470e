//! Triggers a scan of the topology, or of the devices' holders, when the kubelet's allocations may have changed.
//!
//! It works only while [`Notifier::next`] is awaited, and all changes since the last call come as
//! one trigger. [`FileWatch`] handles renames, missing folders, lost events and a lack of inotify.

#[cfg(test)]
mod tests;

use std::{
    future,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use crate::files::watch::{FileChanges, FileWatch};

/// The path of the pod-resources socket, below the kubelet's folder.
pub const POD_RESOURCES_SOCKET: &str = "pod-resources/kubelet.sock";
/// The device manager's state, in the folder for device plugins.
pub const CHECKPOINT: &str = "kubelet_internal_checkpoint";
/// The kubelet's record of ResourceClaims, in its own folder.
pub const DRA_CHECKPOINT: &str = "dra_manager_state";
const STATE_FILES: [&str; 4] = [
    "cpu_manager_state",
    "memory_manager_state",
    CHECKPOINT,
    DRA_CHECKPOINT,
];
/// The kubelet's folder of pods. It is watched because no state file is written when a pod gives
/// back a device.
pub const PODS: &str = "pods";
/// The kubelet may write a file before its API shows the change. So more scans follow, with these
/// gaps. The first is longer than [`FileWatch`] delays a burst of events, so that none falls inside a
/// burst.
const FOLLOW_UPS: [Duration; 2] = [Duration::from_millis(400), Duration::from_millis(1600)];

/// Why it is time to scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    Start,
    Interval,
    /// A state file changed, a pod came or went, or the kubelet started. Or any of that may have.
    Change,
    /// There was a change a moment ago.
    FollowUp,
    /// Asked for with [`Notifier::retry_in`].
    Retry,
    /// Not from the notifier: the topology config or the kubelet's policy has changed.
    Config,
}

impl Trigger {
    pub fn name(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Interval => "interval",
            Self::Change => "change",
            Self::FollowUp => "follow_up",
            Self::Retry => "retry",
            Self::Config => "config",
        }
    }
}

pub struct Notifier {
    dir: PathBuf,
    watch: FileWatch,
    interval: Option<Duration>,
    follow_ups: &'static [Duration],
    /// What comes next, unless something changes first.
    due: Option<(Instant, Trigger)>,
}

impl Notifier {
    /// Starts watching at once. `interval` is the longest time without an event.
    pub fn new(kubelet_dir: &Path, device_plugin_dir: &Path, interval: Option<Duration>) -> Self {
        let below = [PODS, POD_RESOURCES_SOCKET].map(|it| kubelet_dir.join(it));
        Self {
            dir: kubelet_dir.to_owned(),
            watch: FileWatch::new(
                below
                    .into_iter()
                    .chain([kubelet_dir, device_plugin_dir].map(Into::into)),
            ),
            interval,
            follow_ups: &[],
            due: Some((Instant::now(), Trigger::Start)),
        }
    }

    /// Waits for the next event. Cancel-safe.
    pub async fn next(&mut self) -> Trigger {
        let event = loop {
            let due = async {
                let Some((at, event)) = self.due else {
                    return future::pending().await;
                };
                sleep_until(at).await;
                event
            };
            tokio::select! {
                biased;
                event = due => break event,
                changes = self.watch.changed() => if self.is_relevant(&changes) {
                    self.follow_ups = &FOLLOW_UPS;
                    break Trigger::Change;
                },
            }
        };
        if event == Trigger::FollowUp {
            self.follow_ups.split_off_first();
        }
        let follow_up = self.follow_ups.first().map(|&gap| (gap, Trigger::FollowUp));
        let tick = self.interval.map(|gap| (gap, Trigger::Interval));
        self.due = (follow_up.or(tick)).map(|(gap, event)| (Instant::now() + gap, event));
        event
    }

    /// Makes sure of an event within `delay`, even with the interval off.
    pub fn retry_in(&mut self, delay: Duration) {
        let at = Instant::now() + delay;
        if self.due.is_none_or(|(due, _)| at < due) {
            self.due = Some((at, Trigger::Retry));
        }
    }

    fn is_relevant(&self, changes: &FileChanges) -> bool {
        let FileChanges::Paths(paths) = changes else {
            return true;
        };
        paths.iter().any(|path| {
            path.starts_with(self.dir.join(PODS))
                || STATE_FILES.iter().any(|name| path.ends_with(name))
        })
    }
}
