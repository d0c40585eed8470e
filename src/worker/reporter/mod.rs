//! Sends the master each new report, and reconnects after any failure of the master, the network or
//! the token.

mod metrics;
mod outgoing;
mod stream;

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{select_all, unfold},
};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tonic::{Code, Status};
use tracing::{debug, info, warn};

pub use self::metrics::ReporterMetrics;
use self::{
    outgoing::{LastSets, OutgoingReport},
    stream::{Delivery, ReportStream},
};
use super::{config::ConfigUpdates, discovery::ReportUpdates};
use crate::{
    api::{
        dial::{self, Address, DialError},
        v1::{self, worker_message},
    },
    features::Report,
    queue::{Backoff, Retries},
};

/// After a stream that lasted this long, the backoff starts over.
const STABLE_AFTER: Duration = Duration::from_secs(5);
/// A master that stops ends all its streams at once, so its workers spread their reconnects over
/// this long.
const RECONNECT_SPREAD: Duration = Duration::from_secs(4);
/// How long new settings may take to show in a report.
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(5);

/// A message beside the reports. Its newest value, if any, is sent on each new stream and on change.
pub type SideChannel = watch::Receiver<Option<worker_message::Kind>>;

/// How to reach the master. Both files are read afresh for every stream.
#[derive(Debug, clap::Args)]
pub struct MasterFlags {
    /// The master's address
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
    #[error(
        "{0}; the CA is there once a master has started, and the kubelet has had a minute or two to mount it"
    )]
    NoCa(DialError),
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

/// Written by hand because `#[from]` would make the status a `source`, which would print it a
/// second time.
impl From<Status> for ReportError {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl ReportError {
    /// Whether waiting may help without anyone's changing anything.
    fn is_transient(&self) -> bool {
        match self {
            Self::Dial(_) | Self::NoCa(_) => true,
            Self::Status(status) => !matches!(
                status.code(),
                Code::Unauthenticated | Code::PermissionDenied
            ),
            Self::Refused(_) | Self::GaveUp(..) | Self::Interrupted | Self::DiscoveryEnded => false,
        }
    }
}

/// Sends one node's reports to the master.
pub struct Reporter {
    pub master_flags: MasterFlags,
    pub node: String,
    /// With this the master distinguishes this machine from an earlier one of the same name.
    pub boot_id: Option<String>,
    pub reports: ReportUpdates,
    pub side_channels: Vec<SideChannel>,
    /// Receives the Node's settings from the master.
    pub settings: watch::Sender<Option<v1::NodeSettings>>,
    pub config: ConfigUpdates,
    pub metrics: ReporterMetrics,
}

/// The failures in a row, so that each is logged once and waited out longer than the last.
struct FailureStreak {
    retries: Retries,
    last: Option<String>,
}

impl FailureStreak {
    fn new() -> Self {
        Self {
            retries: Retries::new(Backoff::RECONNECT),
            last: None,
        }
    }

    async fn log_and_wait(&mut self, error: &ReportError) {
        let error = error.to_string();
        if self.last.as_ref() == Some(&error) {
            debug!("{error}; trying again");
        } else {
            warn!("{error}; trying again");
        }
        self.last = Some(error);
        self.retries.wait().await;
    }
}

impl Reporter {
    /// Reports every change, and reconnects after every failure. It returns only if discovery has
    /// stopped, which is a bug.
    pub async fn report_for_ever(mut self) -> ReportError {
        let mut config = self.config.clone();
        let (mut failures, mut last_sets) = (FailureStreak::new(), LastSets::default());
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
            let mut opened = None;
            let reporting = async {
                self.newest().await?;
                let stream = self.open(&[]).await?;
                opened = Some(Instant::now());
                self.follow(stream, &mut last_sets).await
            };
            let muted = async {
                config
                    .wait_for(|live| live.value.core.no_publish)
                    .await
                    .is_ok()
            };
            let error = tokio::select! {
                Err(error) = reporting => Some(error),
                true = muted => None,
            };
            self.metrics.connected.set(0);
            // The Node may be recreated unseen, and a slice with the old owner would be deleted.
            self.settings.send_if_modified(|settings| {
                (settings.as_mut()).is_some_and(|it| !std::mem::take(&mut it.node_uid).is_empty())
            });
            match error {
                None => {}
                Some(ReportError::DiscoveryEnded) => return ReportError::DiscoveryEnded,
                Some(error) => {
                    self.metrics.stream_failures.inc();
                    // A busy master may keep a worker waiting for long, and then turn it away.
                    let lasted = opened.map_or(Duration::ZERO, |it| it.elapsed());
                    if lasted > STABLE_AFTER {
                        failures = FailureStreak::new();
                    }
                    // A changed report skips the spread-out delay. Few nodes have one, so that
                    // causes no storm.
                    let delay = timeout(reconnect_delay(lasted), self.reports.changed());
                    let _ = tokio::join!(failures.log_and_wait(&error), delay);
                }
            }
        }
    }

    pub async fn report_once(&mut self, time_limit: Duration) -> Result<(), ReportError> {
        if self.config.borrow().value.core.no_publish {
            info!("core.noPublish is set, so nothing is reported");
            return Ok(());
        }
        let mut failures = FailureStreak::new();
        let tries = async {
            loop {
                let report = self.newest().await?;
                let delivery = async {
                    let mut stream = self.open(&[(dial::ONESHOT_HEADER, "true")]).await?;
                    // These are sent before the report, so that its acknowledgement shows that they
                    // have arrived too.
                    for message in self
                        .side_channels
                        .iter()
                        .filter_map(|it| it.borrow().clone())
                    {
                        stream.send(message).await;
                    }
                    let outgoing =
                        OutgoingReport::new(&self.node, &report, &mut LastSets::default());
                    stream.deliver(outgoing).await
                };
                match delivery.await {
                    Ok(Delivery::Accepted) => {
                        info!(labels = report.labels.len(), "the report is accepted");
                        return Ok(());
                    }
                    Ok(Delivery::Refused(reason)) => return Err(ReportError::Refused(reason)),
                    Err(error) if error.is_transient() => failures.log_and_wait(&error).await,
                    Err(error) => return Err(error),
                }
            }
        };
        let result = timeout(time_limit, tries).await;
        result.unwrap_or_else(|_| {
            Err(ReportError::GaveUp(
                time_limit,
                failures.last.unwrap_or_else(|| "no answer".into()),
            ))
        })
    }

    /// Whether the settings that came with the last answer have changed the report.
    pub async fn settings_changed_report(&mut self) -> bool {
        let were_relayed = self.settings.borrow().is_some();
        were_relayed
            && matches!(
                timeout(SETTINGS_TIMEOUT, self.reports.changed()).await,
                Ok(Ok(()))
            )
    }

    /// Reports now and on every change, for as long as `stream` lasts.
    async fn follow(
        &mut self,
        mut stream: ReportStream,
        last_sets: &mut LastSets,
    ) -> Result<std::convert::Infallible, ReportError> {
        self.metrics.connected.set(1);
        let mut side_channels = select_all(self.side_channels.iter().cloned().map(values));
        loop {
            // Changes that came while the last report was under way merge into one.
            let report = self.newest().await?;
            let outgoing = OutgoingReport::new(&self.node, &report, last_sets);
            match stream.deliver(outgoing).await? {
                Delivery::Accepted => {
                    self.metrics.accepted.inc();
                    info!(master = %stream.master, labels = report.labels.len(), "reported");
                }
                Delivery::Refused(reason) => {
                    self.metrics.refused.inc();
                    warn!("the master refused the report, and keeps the last good one: {reason}");
                }
            }
            loop {
                tokio::select! {
                    changed = self.reports.changed() => break changed.map_err(|_| ReportError::DiscoveryEnded)?,
                    Some(message) = side_channels.next() => stream.send(message).await,
                    Err(error) = stream.idle(&self.master_flags) => return Err(error),
                }
            }
        }
    }

    /// Opens a stream whose metadata is the boot ID and `extra`.
    async fn open(&self, extra: &[(&'static str, &str)]) -> Result<ReportStream, ReportError> {
        let mut metadata = extra.to_vec();
        metadata.extend(self.boot_id.as_deref().map(|id| (dial::BOOT_ID_HEADER, id)));
        ReportStream::open(&self.master_flags, &metadata, self.settings.clone()).await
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

/// How long to wait before reconnecting, after a stream that `lasted` this long. For one that
/// failed at once this is near zero, and the backoff applies instead.
fn reconnect_delay(lasted: Duration) -> Duration {
    lasted.min(RECONNECT_SPREAD).mul_f64(fastrand::f64())
}

/// The value of `channel` now, and then each time that it changes.
fn values(mut channel: SideChannel) -> impl futures::Stream<Item = worker_message::Kind> + Unpin {
    channel.mark_changed();
    Box::pin(unfold(channel, |mut channel| async move {
        loop {
            channel.changed().await.ok()?;
            let value = channel.borrow_and_update().clone();
            if let Some(value) = value {
                return Some((value, channel));
            }
        }
    }))
}

#[cfg(test)]
mod tests {
    use tokio::{net::TcpListener, time::sleep};

    use super::*;
    use crate::files::config::Loaded;

    #[tokio::test(start_paused = true)]
    async fn a_worker_that_waits_long_to_be_turned_away_still_backs_off() {
        fastrand::seed(1);
        let folder = tempfile::tempdir().unwrap();
        let [token_file, ca_file] = ["token", "ca.crt"].map(|name| folder.path().join(name));
        let ca = rcgen::generate_simple_self_signed([]).unwrap().cert;
        std::fs::write(&token_file, "token").unwrap();
        std::fs::write(&ca_file, ca.pem()).unwrap();
        let master = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (_report, reports) = watch::channel(Some(Arc::default()));
        let (_config, config) = watch::channel(Loaded::default().into());
        let reporter = Reporter {
            master_flags: MasterFlags {
                master: master.local_addr().unwrap().to_string().parse().unwrap(),
                token_file,
                ca_file,
                tls_server_name: None,
            },
            node: "n".into(),
            boot_id: None,
            reports,
            side_channels: Vec::new(),
            settings: watch::Sender::default(),
            config,
            metrics: ReporterMetrics::default(),
        };
        tokio::spawn(reporter.report_for_ever());

        let mut delays = Vec::new();
        for _ in 0..100 {
            let closed = Instant::now();
            let _connection = master.accept().await.unwrap();
            delays.push(closed.elapsed());
            sleep(STABLE_AFTER + Duration::from_secs(1)).await;
        }
        // Only the first few are short. Without a backoff, a quarter would be.
        delays.retain(|delay| *delay < Duration::from_secs(1));
        assert!((2..10).contains(&delays.len()), "{delays:?}");
    }

    #[test]
    fn a_fleet_comes_back_evenly_and_within_the_spread() {
        fastrand::seed(1);
        let mut by_second = [0; 4];
        for _ in 0..5000 {
            by_second
                [usize::try_from(reconnect_delay(Duration::from_hours(1)).as_secs()).unwrap()] += 1;
        }
        assert!(by_second.iter().all(|count| (1100..1400).contains(count)));
    }
}
