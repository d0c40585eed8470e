//! Scans when the notifier says so, and keeps the last good result.

use std::{path::Path, time::SystemTime};

use tokio::sync::watch;
use tracing::{debug, info, warn};

use super::{
    TopologyMetrics,
    config::TopologyConfig,
    fingerprint::fingerprint,
    machine::{self, MachineTopology},
    policy::PolicyWatch,
    zones::zones,
};
use crate::{
    api::{
        sets::{MAX_WARNING_BYTES, MAX_WARNINGS},
        topology::{self, FINGERPRINT, InvalidTopology},
        v1::{self, topology_report::State, worker_message::Kind},
    },
    features::Attributes,
    files::{
        blocking::{BlockingError, BlockingTask},
        config::LiveConfig,
        dir::ReadError,
    },
    queue::{Backoff, Retries},
    text,
    worker::{
        discovery::Host,
        kubelet::{KubeletClient, KubeletError},
        notifier::{Notifier, Trigger},
    },
};

#[derive(Debug, thiserror::Error)]
enum ScanError {
    #[error(transparent)]
    Kubelet(#[from] KubeletError),
    #[error(transparent)]
    Sysfs(#[from] ReadError),
    #[error("cannot read sysfs: {0}")]
    Blocking(#[from] BlockingError),
    #[error("the result cannot be published: {0}")]
    Invalid(#[from] InvalidTopology),
}

pub struct TopologyScanner {
    host: Host,
    kubelet: KubeletClient,
    kubelet_started: Option<SystemTime>,
    sysfs: BlockingTask<Result<MachineTopology, ReadError>>,
    config: watch::Receiver<LiveConfig<TopologyConfig>>,
    policies: PolicyWatch,
    metrics: TopologyMetrics,
    /// The newest scan has failed.
    is_stale: bool,
    retries: Retries,
    last: v1::TopologyReport,
}

impl TopologyScanner {
    pub fn new(
        host: Host,
        kubelet_dir: &Path,
        config: watch::Receiver<LiveConfig<TopologyConfig>>,
        policies: PolicyWatch,
        metrics: TopologyMetrics,
    ) -> Self {
        let kubelet = KubeletClient::new(kubelet_dir);
        Self {
            host,
            kubelet_started: kubelet.started(),
            kubelet,
            sysfs: BlockingTask::default(),
            config,
            policies,
            metrics,
            is_stale: false,
            retries: Retries::new(Backoff::RECONNECT),
            last: v1::TopologyReport::default(),
        }
    }

    pub async fn run(mut self, mut notifier: Notifier, reports: &watch::Sender<Option<Kind>>) {
        // The first scan waits for the policy. Otherwise each start would publish once without it,
        // and once with it.
        let _ = self.policies.newest.wait_for(Option::is_some).await;
        loop {
            let trigger = tokio::select! {
                trigger = notifier.next() => {
                    self.refresh_policy();
                    trigger
                }
                Ok(()) = self.config.changed() => Trigger::Config,
                Ok(()) = self.policies.newest.changed() => Trigger::Config,
            };
            let trigger = trigger.name();
            let report = self.report().await;
            (self.metrics.scans.get_or_create(&[("trigger", trigger)])).inc();
            self.metrics.stale.set(self.is_stale.into());
            if self.is_stale {
                self.metrics.failures.inc();
                notifier.retry_in(self.retries.next_delay());
            }
            debug!(
                trigger,
                changed = report != self.last,
                "scanned the topology"
            );
            if report != self.last {
                reports.send_replace(Some(Kind::Topology(report.clone())));
                self.last = report;
            }
        }
    }

    fn refresh_policy(&mut self) {
        let before = std::mem::replace(&mut self.kubelet_started, self.kubelet.started());
        self.policies.refresh(before != self.kubelet_started);
    }

    async fn report(&mut self) -> v1::TopologyReport {
        let config = self.config.borrow_and_update().clone();
        self.metrics.config_error.set(config.error.is_some().into());
        let policy = self.policies.newest.borrow_and_update().clone();
        let policy = policy.unwrap_or_default();
        let (state, failure) = match self.scan(&config.value, policy.attributes).await {
            Ok(topology) => {
                self.retries.reset();
                if std::mem::take(&mut self.is_stale) || self.last.state.is_none() {
                    info!(zones = topology.zones.len(), "the topology is current");
                }
                (Some(State::Found(topology)), None)
            }
            Err(error) => {
                self.is_stale = true;
                let warning = format!("the last good scan stays in use, if there is one: {error}");
                (self.last.state.clone(), Some(warning))
            }
        };

        let line = |it: String| text::showable(&it, MAX_WARNING_BYTES);
        let own = failure.into_iter().chain(policy.warning);
        let mut warnings: Vec<_> = own.map(line).collect();
        for new in (warnings.iter()).filter(|it| !self.last.warnings.contains(it)) {
            warn!("topology: {new}");
        }
        // The task that reloads the config has logged these already.
        let error = (config.error).map(|it| format!("the last good config is in force: {it}"));
        warnings.extend(error.into_iter().chain(config.warnings).map(line));
        warnings.truncate(MAX_WARNINGS);
        v1::TopologyReport { state, warnings }
    }

    async fn scan(
        &mut self,
        config: &TopologyConfig,
        mut attributes: Attributes,
    ) -> Result<v1::Topology, ScanError> {
        let root = self.host.root.clone();
        let machine = self.sysfs.run(move || machine::read(&root)).await??;
        let listing = self.kubelet.ask().await?;
        let excludes = |resource: &str| config.excludes(&self.host.node_name, resource);
        let zones = zones(&machine, &listing, excludes);
        attributes.extend(fingerprint(&listing.pods).map(|it| (FINGERPRINT.into(), it)));
        attributes.extend(machine.core_kinds);
        let topology = v1::Topology { zones, attributes };
        topology::check(&topology)?;
        Ok(topology)
    }
}
