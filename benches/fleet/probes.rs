//! Times single reports, from the change in a worker to the label in a watch.

use std::{pin::pin, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    core::PartialObjectMeta,
    runtime::watcher::{self, Event},
};
use tokio::time::{Instant, interval, timeout};

use crate::{fleet::Fleet, harness::Harness, machines};

const LABEL: &str = "feature.node.kubernetes.io/probe";
/// Probes are sent at a fixed rate, not one after another, so that a stall affects the samples for
/// as long as it lasts.
pub const INTERVAL: Duration = Duration::from_millis(50);
/// The minimum number of probes for a percentile.
pub const SAMPLES: usize = 300;
/// How many nodes, spread over the fleet, send probes in rotation. The watch sees only these.
const NODES: usize = 100;
const DEADLINE: Duration = Duration::from_mins(1);

pub struct Probes<'a> {
    harness: &'a Harness<'a>,
    fleet: &'a Fleet,
    events: BoxStream<'static, watcher::Result<Event<PartialObjectMeta<Node>>>>,
    pending: Vec<Probe>,
    sent: usize,
    /// The latency of each probe, in milliseconds.
    pub samples: Vec<f64>,
}

struct Probe {
    node: String,
    serial: u64,
    sent: Instant,
}

impl<'a> Probes<'a> {
    pub async fn new(harness: &'a Harness<'a>, fleet: &'a Fleet) -> Result<Self> {
        let nodes = Api::all(harness.cluster.admin.0.clone());
        let mut events = watcher::watcher(nodes, watcher::Config::default().labels(LABEL)).boxed();
        while !matches!(events.try_next().await?, Some(Event::InitDone) | None) {}
        Ok(Self {
            harness,
            fleet,
            events,
            pending: Vec::new(),
            sent: 0,
            samples: Vec::new(),
        })
    }

    /// Sends probes until `work` is over, and then waits for the last of them.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (mut work, mut clock) = (pin!(work), interval(INTERVAL));
        let result = loop {
            tokio::select! {
                biased;
                event = self.events.try_next() => self.take(event?)?,
                _ = clock.tick() => self.send(),
                result = &mut work => break result?,
            }
        };
        while let Some(oldest) = self.pending.first() {
            let left = DEADLINE.saturating_sub(oldest.sent.elapsed());
            let event = timeout(left, self.events.try_next()).await;
            self.take(event.context("a report never became a label")??)?;
        }
        ensure!(!self.samples.is_empty(), "no probe was sent");
        Ok(result)
    }

    fn send(&mut self) {
        let index = self.sent % NODES * self.harness.nodes / NODES;
        let serial = self.harness.serial();
        self.sent += 1;
        self.pending.push(Probe {
            node: machines::name(index),
            serial,
            sent: Instant::now(),
        });
        self.fleet.label(index, LABEL, serial.to_string());
    }

    fn take(&mut self, event: Option<Event<PartialObjectMeta<Node>>>) -> Result<()> {
        let (Event::Apply(node) | Event::InitApply(node)) = event.context("the watch ended")?
        else {
            return Ok(());
        };
        let serial: u64 = node.labels().get(LABEL).context("no label")?.parse()?;
        // A probe that a later report has superseded counts as arriving with that report.
        let name = node.name_any();
        let has_arrived = |probe: &mut Probe| probe.node == name && probe.serial <= serial;
        let arrived = self.pending.extract_if(.., has_arrived);
        (self.samples).extend(arrived.map(|probe| probe.sent.elapsed().as_secs_f64() * 1e3));
        Ok(())
    }
}

/// The nearest-rank percentile: the smallest sample that `percent` of the samples do not exceed.
pub fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() * percent).div_ceil(100).saturating_sub(1);
    sorted.get(rank).copied().unwrap_or(f64::NAN)
}
