//! The simulated workers. Each is the real reporter, with its own connection and token.

use std::{ffi::OsString, sync::Arc, time::Duration};

use anyhow::Result;
use clap::Parser;
use tokio::{sync::watch, task::JoinSet, time::sleep};

use crate::{
    cluster::Cluster,
    features::Report,
    files::config::Live,
    machines,
    worker::{
        config::WorkerConfig,
        health::Health,
        reporter::{Link, ReportError, Reporter},
    },
};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    link: Link,
}

pub struct Fleet {
    reports: Vec<watch::Sender<Option<Arc<Report>>>>,
    config: watch::Sender<Live<WorkerConfig>>,
    /// The counters of all workers together.
    health: Arc<Health>,
    workers: JoinSet<ReportError>,
}

/// The flags with which `node`'s worker reaches `master`.
pub fn link(cluster: &Cluster, master: &str, node: &str) -> [OsString; 6] {
    [
        "--master".into(),
        master.into(),
        "--token-file".into(),
        cluster.token_file(node).into(),
        "--ca-file".into(),
        cluster.path("nodemark-ca.crt").into(),
    ]
}

impl Fleet {
    /// None is connected yet.
    pub fn new(reports: &[Arc<Report>]) -> Self {
        let reports = reports.iter().cloned().map(Some);
        Self {
            reports: reports.map(watch::Sender::new).collect(),
            config: watch::Sender::default(),
            health: Arc::default(),
            workers: JoinSet::new(),
        }
    }

    /// Ends every worker that runs, and starts them all, each `gap` after the one before.
    pub async fn connect(&mut self, cluster: &Cluster, master: &str, gap: Duration) -> Result<()> {
        self.workers.shutdown().await;
        self.health = Arc::default();
        for (index, reports) in self.reports.iter().enumerate() {
            let node = machines::name(index);
            let flags = link(cluster, master, &node);
            let reporter = Reporter {
                link: Flags::try_parse_from(["worker".into()].into_iter().chain(flags))?.link,
                node,
                boot_id: None,
                reports: reports.subscribe(),
                notes: Vec::new(),
                settings: watch::Sender::default(),
                config: self.config.subscribe(),
                health: self.health.clone(),
            };
            let turn = sleep(gap * index.try_into()?);
            self.workers.spawn(async {
                turn.await;
                reporter.report_for_ever().await
            });
        }
        Ok(())
    }

    /// Reports that the master has taken since [`Self::connect`].
    pub fn accepted(&self) -> usize {
        self.health.accepted.get().try_into().unwrap_or(usize::MAX)
    }

    /// Streams that broke or were refused since [`Self::connect`].
    pub fn failures(&self) -> u64 {
        self.health.stream_failures.get()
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
