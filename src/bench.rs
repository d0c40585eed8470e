//! What `benches/fleet` needs of the library: made-up reports, and real reporters to send them.
//! This is no stable interface.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    sync::Arc,
    time::Duration,
};

use clap::Parser;
use jiff::Timestamp;
use tokio::{sync::watch, task::JoinSet, time::sleep};

pub use crate::api::dial::prefer_x25519;
use crate::{
    features::{FeatureSet, FeaturesSpec, Origin, Report, SetState, origins},
    files::config::{LiveConfig, Loaded},
    master::cache::history::{Change, History},
    rules::filter::ItemKind,
    worker::{
        config::WorkerConfig,
        reporter::{MasterFlags, ReportError, Reporter, ReporterMetrics},
    },
};

/// Labels, or the attributes of a set.
pub type Pairs = BTreeMap<String, String>;

/// The content of a feature set.
pub enum SetContent {
    /// Names without values.
    Flags(BTreeSet<String>),
    /// Names with values.
    Attributes(Pairs),
    /// A list of devices.
    Instances(Vec<Pairs>),
}

/// What one made-up machine reports. Clones share their sets.
#[derive(Clone, Default)]
pub struct MachineReport(Arc<Report>);

impl MachineReport {
    /// Adds or replaces a set.
    pub fn insert(&mut self, name: &str, content: SetContent) {
        let set = match content {
            SetContent::Flags(flags) => FeatureSet::of_flags(flags),
            SetContent::Attributes(attributes) => FeatureSet::of_attributes(attributes),
            SetContent::Instances(instances) => FeatureSet::of_instances(instances),
        };
        Arc::make_mut(&mut self.0).features.insert(name, set);
    }

    /// Adds `pairs` to the attributes of each set that `picks` accepts by its name.
    pub fn add_attributes(&mut self, picks: impl Fn(&str) -> bool, pairs: &Pairs) {
        let extend = |(name, reading): (&str, &SetState)| {
            let mut reading = reading.clone();
            if let SetState::Found(set) = &mut reading
                && picks(name)
            {
                let attributes = Arc::make_mut(set).attributes.get_or_insert_default();
                *attributes = attributes.and(&pairs.into());
            }
            (name.to_owned(), reading)
        };
        let report = Arc::make_mut(&mut self.0);
        report.features = report.features.iter().map(extend).collect();
    }

    /// Adds labels. Each counts as coming from the source that its name begins with.
    pub fn add_labels(&mut self, labels: Pairs) {
        let origin = |(key, value): (&String, &String)| Origin {
            source: format!(
                "source {}",
                key.split(['/', '-']).nth(1).unwrap_or_default()
            ),
            key: key.clone(),
            value: Some(value.clone()),
            rejection: None,
        };
        let report = Arc::make_mut(&mut self.0);
        report.labels.extend(labels);
        let all: Vec<_> = report.labels.iter().map(origin).collect();
        report.origins = origins::pack(&all, &report.labels).map(Arc::new);
    }

    /// The labels that it asks for.
    #[must_use]
    pub fn labels(&self) -> &Pairs {
        &self.0.labels
    }

    /// The size of its features as JSON in NFD's NodeFeature.
    #[must_use]
    pub fn json_bytes(&self) -> usize {
        serde_json::to_vec(&FeaturesSpec::from(&self.0.features)).map_or(0, |json| json.len())
    }
}

/// A history that has reached its limits: on each of `nodes`, labels have changed often to a value
/// that all share, and often to one of the node's own.
#[must_use]
pub fn full_history(nodes: &[String]) -> impl Sized + use<> {
    let (history, now) = (History::default(), Timestamp::now());
    for node in nodes {
        history.begin(node);
    }
    for write in 0..200 {
        for node in nodes {
            let is_shared = write % 100 < 50;
            let change = Change {
                kind: ItemKind::Label,
                key: format!("feature.node.kubernetes.io/label-{write}"),
                before: Some("earlier".into()),
                after: Some(if is_shared { "true" } else { node }.into()),
                cause: "rule \"example\" of NodeFeatureRule example".into(),
            };
            history.record(node, "123456789", vec![change], now);
        }
    }
    history
}

#[derive(Parser)]
struct WorkerFlags {
    #[command(flatten)]
    master_flags: MasterFlags,
}

/// Simulated workers. Each is the real reporter, with its own connection and token.
pub struct Fleet {
    reports: Vec<watch::Sender<Option<Arc<Report>>>>,
    config: watch::Sender<LiveConfig<WorkerConfig>>,
    /// The counters of all workers together.
    metrics: ReporterMetrics,
    workers: JoinSet<ReportError>,
}

impl Fleet {
    /// One worker for each report. None is connected yet.
    #[must_use]
    pub fn new(reports: &[MachineReport]) -> Self {
        let reports = reports.iter().map(|report| Some(report.0.clone()));
        Self {
            reports: reports.map(watch::Sender::new).collect(),
            config: watch::Sender::new(Loaded::default().into()),
            metrics: ReporterMetrics::default(),
            workers: JoinSet::new(),
        }
    }

    /// Ends every worker that runs, and starts them all, each `gap` after the one before. `worker`
    /// gives the node's name for each index, and the flags with which it reaches the master.
    ///
    /// # Errors
    ///
    /// If those are not a worker's flags.
    pub async fn connect(
        &mut self,
        worker: impl Fn(usize) -> (String, Vec<OsString>),
        gap: Duration,
    ) -> anyhow::Result<()> {
        self.workers.shutdown().await;
        self.metrics = ReporterMetrics::default();
        for (index, reports) in self.reports.iter().enumerate() {
            let (node, flags) = worker(index);
            let reporter = Reporter {
                master_flags: WorkerFlags::try_parse_from(
                    ["worker".into()].into_iter().chain(flags),
                )?
                .master_flags,
                node,
                boot_id: None,
                reports: reports.subscribe(),
                side_channels: Vec::new(),
                settings: watch::Sender::default(),
                config: self.config.subscribe(),
                metrics: self.metrics.clone(),
            };
            let delay = sleep(gap * index.try_into()?);
            self.workers.spawn(async {
                delay.await;
                reporter.report_for_ever().await
            });
        }
        Ok(())
    }

    /// Reports that the master has taken since [`Self::connect`].
    #[must_use]
    pub fn accepted(&self) -> usize {
        self.metrics.accepted.get().try_into().unwrap_or(usize::MAX)
    }

    /// Streams that broke or were refused since [`Self::connect`].
    #[must_use]
    pub fn failures(&self) -> u64 {
        self.metrics.stream_failures.get()
    }

    /// Changes one node's report, as a line in `features.d` would.
    pub fn label(&self, index: usize, key: &str, value: String) {
        self.reports[index].send_modify(|report| {
            if let Some(report) = report {
                Arc::make_mut(report).labels.insert(key.into(), value);
            }
        });
    }
}
