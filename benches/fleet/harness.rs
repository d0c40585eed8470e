//! One cluster, and the steps that scenarios are made of.

use std::{cell::Cell, fs, path::Path, time::Duration};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use nodemark::bench::MachineReport;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::{
    ROOT,
    audit::Audit,
    bare::{self, Node},
    cluster::Cluster,
    figures::{self, Figure},
    fleet::Fleet,
    machines,
    master::{Master, Setup},
    process,
    progress::Progress,
    results::Results,
    subject::Subject,
};

/// What the rule that is rolled out sets on every node.
pub const ROLLOUT_LABEL: &str = "feature.node.kubernetes.io/rollout";
/// The polling interval for checks that cost nothing.
pub const FAST_POLL: Duration = Duration::from_millis(10);
/// The polling interval for the master's metrics. Each read costs the master a pass over all nodes, so a
/// scenario starts to poll only when it is nearly done.
const METRICS_POLL: Duration = Duration::from_millis(250);
/// The gap between workers connecting to a new master. 5,000 workers that wait for a master all
/// retry within 5 s.
const CONNECT_GAP: Duration = Duration::from_millis(1);

/// What the scenarios share for one size of cluster.
pub struct Harness<'a> {
    pub nodes: usize,
    pub cluster: Cluster,
    pub subject: Subject,
    pub setup: Setup,
    pub reports: Vec<MachineReport>,
    pub progress: &'a Progress,
    pub results: &'a mut Results,
    /// The master and workers that the last scenario left running.
    pub system: Option<System>,
    /// The Nodes as the last master left them in a new cluster, and then after a rollout.
    pub written: Option<[Vec<Node>; 2]>,
    serial: Cell<u64>,
}

/// A master and its workers.
pub struct System {
    pub master: Master,
    pub fleet: Fleet,
}

impl<'a> Harness<'a> {
    pub async fn new(
        nodes: usize,
        binary: &Path,
        results: &'a mut Results,
        progress: &'a Progress,
    ) -> Result<Self> {
        progress.section(format!("{nodes} nodes"));
        let cluster = Cluster::start().await?;
        for name in ["rules.yaml", "daemonsets.yaml"] {
            let file = Path::new(ROOT).join("benches/fleet").join(name);
            process::output(cluster.kubectl().args(["apply", "-f"]).arg(file)).await?;
        }

        progress.step("creating Nodes and tokens", nodes);
        let add = async |index| {
            let (name, node) = (machines::name(index), machines::node(index));
            cluster.add_node(&name, &node).await?;
            progress.advance();
            anyhow::Ok(())
        };
        let added = stream::iter(0..nodes).map(add);
        (added
            .buffer_unordered(bare::PARALLELISM)
            .try_collect::<()>())
        .await?;

        let log = results.folder().join(format!("master-{nodes}.log"));
        let mut harness = Self {
            nodes,
            setup: Setup::new(binary, cluster.path("master.kubeconfig"), log)?,
            cluster,
            reports: machines::reports(nodes),
            progress,
            results,
            subject: Subject::Current,
            system: None,
            written: None,
            serial: Cell::new(0),
        };
        let path = format!("/api/v1/nodes/{}", machines::name(0));
        let node = harness.cluster.admin.get::<Value>(&path).await?.to_string();
        let features = harness.reports[0].json_bytes();
        harness.record(figures::NODE_SIZE, node.len() as f64 / 1e3)?;
        harness.record(figures::REPORT_SIZE, features as f64 / 1e3)?;
        Ok(harness)
    }

    /// Stops what was left running. Later masters are of `binary`, and later figures of `subject`.
    pub async fn switch_to(&mut self, subject: Subject, binary: &Path) -> Result<()> {
        self.clear().await?;
        (self.subject, self.setup.binary) = (subject, binary.into());
        if subject == Subject::Bare {
            return Ok(());
        }
        self.record(figures::BINARY, fs::metadata(binary)?.len() as f64 / 1e6)
    }

    pub fn record(&mut self, figure: Figure, value: f64) -> Result<()> {
        let shown = figure.show(value);
        self.progress.log(&format!("  {}: {shown}", figure.title));
        self.results.record(self.nodes, self.subject, figure, value)
    }

    /// Returns a number that is higher than any that it returned before.
    pub fn serial(&self) -> u64 {
        self.serial.update(|serial| serial + 1);
        self.serial.get()
    }

    /// Starts a master, and then all workers.
    pub async fn launch(&self, reports: &[MachineReport], max_qps: u32) -> Result<System> {
        let master = Master::start(&self.setup, &self.cluster, self.progress, max_qps).await?;
        let mut fleet = Fleet::new(reports);
        crate::fleet::connect(&mut fleet, &self.cluster, &self.setup.address, CONNECT_GAP).await?;
        Ok(System { master, fleet })
    }

    /// Returns a master with this rate limit and an empty queue, and its workers. It reuses those
    /// that were left running, if it can.
    pub async fn idle_system(&mut self, max_qps: u32) -> Result<System> {
        let running = self.system.take_if(|it| it.master.max_qps == max_qps);
        self.clear().await?;
        let system = match running {
            Some(system) => system,
            None => self.launch(&self.reports, max_qps).await?,
        };
        self.until_accepted(&system.fleet).await?;
        self.until_current(&system.master).await?;
        Ok(system)
    }

    /// Stops what was left running.
    pub async fn clear(&mut self) -> Result<()> {
        match self.system.take() {
            Some(system) => system.master.stop().await,
            None => Ok(()),
        }
    }

    pub async fn until_accepted(&self, fleet: &Fleet) -> Result<()> {
        self.until_accepted_beyond(fleet, 0).await
    }

    /// Waits until one report for each node has been accepted, beyond the `earlier` count.
    pub async fn until_accepted_beyond(&self, fleet: &Fleet, earlier: usize) -> Result<()> {
        let accepted = async || Ok(fleet.accepted() - earlier);
        (self
            .progress
            .until("reports", self.nodes, FAST_POLL, accepted))
        .await
    }

    pub async fn until_current(&self, master: &Master) -> Result<()> {
        let current = async || master.current_nodes().await;
        (self.progress)
            .until("current nodes", self.nodes, METRICS_POLL, current)
            .await
    }

    pub async fn until_written(&self, audit: &mut Audit) -> Result<()> {
        let written = async || Ok(audit.counts()?.written.len());
        (self.progress)
            .until("the master writes", self.nodes, FAST_POLL, written)
            .await
    }

    /// Creates or changes a rule that matches every node. Returns the value that it sets.
    pub async fn roll_out(&self) -> Result<String> {
        let value = self.serial().to_string();
        let path = "/apis/nfd.k8s-sigs.io/v1alpha1/nodefeaturerules/rollout?fieldManager=bench";
        let (kind, rule) = ("application/apply-patch+yaml", rollout_rule(&value));
        let _: IgnoredAny = (self.cluster.admin.send("PATCH", path, kind, rule)).await?;
        Ok(value)
    }

    /// Resets the cluster to its state before any master and any rollout. No master may be running.
    pub async fn unlabel(&self) -> Result<Vec<Node>> {
        let delete = ["delete", "nfr", "rollout", "--ignore-not-found"];
        process::output(self.cluster.kubectl().args(delete)).await?;
        let mut nodes = bare::list(&self.cluster).await?;
        let blank: Vec<_> = nodes.iter().map(Node::blank).collect();
        let (cluster, progress) = (&self.cluster, self.progress);
        bare::patch_all(cluster, progress, "removing labels", &mut nodes, &blank).await?;
        Ok(nodes)
    }

    /// Lists the Nodes, and checks that each has the labels of its report, a label from the rules,
    /// and the value of `rollout`.
    pub async fn checked_nodes(&self, rollout: Option<&str>) -> Result<Vec<Node>> {
        let nodes = bare::list(&self.cluster).await?;
        ensure!(nodes.len() == self.nodes, "Nodes have come or gone");
        for (node, report) in nodes.iter().zip(&self.reports) {
            let has = |key: &str| node.labels.get(key).map(String::as_str);
            let name = &node.name;
            for (key, value) in report.labels() {
                ensure!(has(key) == Some(value), "{name} lacks {key}={value}");
            }
            let templated = has("feature.node.kubernetes.io/pci-8086.count");
            ensure!(templated.is_some(), "{name} lacks the labels of the rules");
            ensure!(has(ROLLOUT_LABEL) == rollout, "the rollout missed {name}");
        }
        Ok(nodes)
    }

    pub async fn close(self) {
        drop(self.system);
        self.cluster.stop().await;
    }
}

pub fn rollout_rule(value: &str) -> Vec<u8> {
    let rule = json!({
        "apiVersion": "nfd.k8s-sigs.io/v1alpha1",
        "kind": "NodeFeatureRule",
        "metadata": {"name": "rollout"},
        "spec": {"rules": [{
            "name": "rollout",
            "labels": {ROLLOUT_LABEL: value},
            "matchFeatures": [{
                "feature": "kernel.version",
                "matchExpressions": {"major": {"op": "Exists"}},
            }],
        }]},
    });
    rule.to_string().into_bytes()
}
