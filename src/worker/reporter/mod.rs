//! Keeps the master told, through whatever happens to the master, the network or the token.

mod outgoing;
mod stream;

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{select_all, unfold},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tonic::{Code, Status};
use tracing::{debug, info, warn};

use self::stream::{Stream, Verdict};
use super::{changes::Note, config::WorkerConfig, health::Health};
use crate::{
    api::{
        dial::{self, Address, DialError},
        v1::{self, worker_message},
    },
    features::Report,
    files::config::Live,
    queue::Backoff,
};

/// After a stream that lasted this long, the backoff starts over.
const STEADY: Duration = Duration::from_secs(5);
/// A master that goes ends all its streams at once. Its workers come back over this long.
const SPREAD: Duration = Duration::from_secs(4);
/// How long new settings may take to show in a report.
const SETTINGS_EFFECT: Duration = Duration::from_secs(5);

/// `None` until the first scan is over.
type Reports = watch::Receiver<Option<Arc<Report>>>;
type Configs = watch::Receiver<Live<WorkerConfig>>;

/// How to reach the master. Both files are read afresh for every stream.
#[derive(Debug, clap::Args)]
pub struct Link {
    /// The master
    #[arg(long, value_name = "HOST:PORT", default_value = "nodemark-master:8443")]
    master: Address,
    /// A token of the worker's account, with audience nodemark, bound to this node
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/var/run/secrets/nodemark/token"
    )]
    token_file: PathBuf,
    /// The CA of the master's certificate
    #[arg(long, value_name = "FILE", default_value = "/etc/nodemark/ca/ca.crt")]
    ca_file: PathBuf,
    /// The name that the certificate must have [default: the host of --master; for an IP address, nodemark-master]
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the stream to the master ended with {}", dial::describe(.0))]
    Status(Status),
    #[error("the master refused the report: {0}")]
    Refused(String),
    #[error("no report was accepted within {0:?}: {1}")]
    GaveUp(Duration, String),
    #[error("stopped before the report was accepted")]
    Interrupted,
    #[error("discovery has stopped, which is a bug in nodemark")]
    DiscoveryEnded,
}

/// Not a `source`, which would print the status a second time.
impl From<Status> for ReportError {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl ReportError {
    /// Whether waiting may help without anyone's changing anything.
    fn may_pass(&self) -> bool {
        match self {
            Self::Dial(_) => true,
            Self::Status(status) => !matches!(
                status.code(),
                Code::Unauthenticated | Code::PermissionDenied
            ),
            Self::Refused(_) | Self::GaveUp(..) | Self::Interrupted | Self::DiscoveryEnded => false,
        }
    }
}

pub struct Reporter {
    pub link: Link,
    pub node: String,
    /// By this the master tells this machine from an earlier one of the same name.
    pub boot_id: Option<String>,
    pub reports: Reports,
    pub notes: Vec<Note>,
    /// Gets what the master relays.
    pub settings: watch::Sender<Option<v1::NodeSettings>>,
    pub config: Configs,
    pub health: Arc<Health>,
}

/// The failures in a row, so that each is logged once and waited out longer than the last.
#[derive(Default)]
struct Failures {
    count: u32,
    last: Option<String>,
}

impl Failures {
    async fn wait_out(&mut self, error: &ReportError) {
        let error = error.to_string();
        if self.last.as_ref() == Some(&error) {
            debug!("{error}; trying again");
        } else {
            warn!("{error}; trying again");
        }
        self.last = Some(error);
        sleep(Backoff::RECONNECT.delay(self.count)).await;
        self.count = self.count.saturating_add(1);
    }
}

impl Reporter {
    /// Returns only for a fault of our own.
    pub async fn report_for_ever(mut self) -> ReportError {
        let mut config = self.config.clone();
        let mut failures = Failures::default();
        loop {
            if config.borrow().value.core.no_publish {
                info!("core.noPublish is set, so nothing is reported");
            }
            if config
                .wait_for(|live| !live.value.core.no_publish)
                .await
                .is_err()
            {
                return ReportError::DiscoveryEnded;
            }
            let opened = Instant::now();
            let muted = async {
                config
                    .wait_for(|live| live.value.core.no_publish)
                    .await
                    .is_ok()
            };
            let error = tokio::select! {
                Err(error) = self.follow() => Some(error),
                true = muted => None,
            };
            self.health.connected.set(0);
            match error {
                None => {}
                Some(ReportError::DiscoveryEnded) => return ReportError::DiscoveryEnded,
                Some(error) => {
                    self.health.stream_failures.inc();
                    let lasted = opened.elapsed();
                    if lasted > STEADY {
                        failures = Failures::default();
                    }
                    // News does not wait for its turn: few nodes have any.
                    let turn = timeout(turn(lasted), self.reports.changed());
                    let _ = tokio::join!(failures.wait_out(&error), turn);
                }
            }
        }
    }

    pub async fn report_once(&mut self, patience: Duration) -> Result<(), ReportError> {
        if self.config.borrow().value.core.no_publish {
            info!("core.noPublish is set, so nothing is reported");
            return Ok(());
        }
        let mut failures = Failures::default();
        let tries = async {
            loop {
                let report = self.newest().await?;
                let delivery = async {
                    let mut stream = self.open().await?;
                    // First, so that the answer to the report shows that they have arrived.
                    for note in self.notes.iter().filter_map(|note| note.borrow().clone()) {
                        stream.send(note).await;
                    }
                    stream.deliver(&self.node, &report).await
                };
                match delivery.await {
                    Ok(Verdict::Accepted) => {
                        info!(labels = report.labels.len(), "the report is accepted");
                        return Ok(());
                    }
                    Ok(Verdict::Refused(reason)) => return Err(ReportError::Refused(reason)),
                    Err(error) if error.may_pass() => failures.wait_out(&error).await,
                    Err(error) => return Err(error),
                }
            }
        };
        let result = timeout(patience, tries).await;
        result.unwrap_or_else(|_| {
            Err(ReportError::GaveUp(
                patience,
                failures.last.unwrap_or_else(|| "no answer".into()),
            ))
        })
    }

    /// Whether the settings that came with the last answer have changed the report.
    pub async fn has_news_from_settings(&mut self) -> bool {
        let were_relayed = self.settings.borrow().is_some();
        were_relayed
            && matches!(
                timeout(SETTINGS_EFFECT, self.reports.changed()).await,
                Ok(Ok(()))
            )
    }

    /// Reports now and on every change, for as long as one stream lasts.
    async fn follow(&mut self) -> Result<std::convert::Infallible, ReportError> {
        self.newest().await?;
        let mut stream = self.open().await?;
        self.health.connected.set(1);
        let mut notes = select_all(self.notes.iter().cloned().map(values));
        loop {
            // Changes that came while the last report was under way merge into one.
            let report = self.newest().await?;
            match stream.deliver(&self.node, &report).await? {
                Verdict::Accepted => {
                    self.health.accepted.inc();
                    info!(master = %stream.master, labels = report.labels.len(), "reported");
                }
                Verdict::Refused(reason) => {
                    self.health.refused.inc();
                    warn!("the master refused the report, and keeps the last good one: {reason}");
                }
            }
            loop {
                tokio::select! {
                    changed = self.reports.changed() => break changed.map_err(|_| ReportError::DiscoveryEnded)?,
                    Some(note) = notes.next() => stream.send(note).await,
                    Err(error) = stream.idle(&self.link) => return Err(error),
                }
            }
        }
    }

    async fn open(&self) -> Result<Stream, ReportError> {
        Stream::open(&self.link, self.boot_id.as_deref(), self.settings.clone()).await
    }

    async fn newest(&mut self) -> Result<Arc<Report>, ReportError> {
        let report = self
            .reports
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|report| report.clone());
        report.ok_or(ReportError::DiscoveryEnded)
    }
}

/// When to come back after a stream that `lasted` so long. One that failed at once is left to the
/// backoff, whose jitter grows.
fn turn(lasted: Duration) -> Duration {
    lasted.min(SPREAD).mul_f64(fastrand::f64())
}

/// What `note` says now, and then each time that it changes.
fn values(mut note: Note) -> impl futures::Stream<Item = worker_message::Kind> + Unpin {
    note.mark_changed();
    Box::pin(unfold(note, |mut note| async move {
        loop {
            note.changed().await.ok()?;
            let value = note.borrow_and_update().clone();
            if let Some(value) = value {
                return Some((value, note));
            }
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fleet_comes_back_evenly_and_within_the_spread() {
        fastrand::seed(1);
        let mut by_second = [0; 4];
        for _ in 0..5000 {
            by_second[usize::try_from(turn(Duration::from_hours(1)).as_secs()).unwrap()] += 1;
        }
        assert!(by_second.iter().all(|count| (1100..1400).contains(count)));
    }
}
