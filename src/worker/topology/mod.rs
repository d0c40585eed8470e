//! Keeps account of what is free in each NUMA zone.
//!
//! A scan asks the kubelet, reads the [`machine`], and works out the [`zones`] from both. One
//! that fails changes nothing but the warnings.

mod config;
mod fingerprint;
pub mod machine;
mod metrics;
pub mod policy;
mod scanner;
#[cfg(test)]
mod tests;
mod zones;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::watch;

pub use self::config::TopologyConfig;
use self::scanner::TopologyScanner;
use super::{discovery::Host, notifier::Notifier, reporter::SideChannel};
use crate::{
    api::v1::{self, topology_report::State, worker_message::Kind},
    files::{
        config::{self as config_file, ConfigSource},
        saved_config,
    },
    gocompat::duration::GoDuration,
};

pub use self::metrics::TopologyMetrics;

const DEFAULT_CONFIG: &str = "/etc/kubernetes/node-feature-discovery/nfd-topology-updater.conf";
const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct TopologyFlags {
    /// Report what is free in each NUMA zone, for the node's NodeResourceTopology
    #[arg(long)]
    topology: bool,
    /// The longest time between two scans; with 0, only the kubelet's changes cause one
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    topology_interval: GoDuration,
    /// File of resources to leave out [default: NFD's nfd-topology-updater.conf, if it is there]
    #[arg(long, value_name = "FILE")]
    topology_config: Option<PathBuf>,
    #[command(flatten)]
    policy: policy::KubeletConfigFlags,
}

/// Scans until the channel is dropped. Its value is `None` until the first scan is over.
///
/// Without `--topology` the value says that topology is off, which removes the
/// NodeResourceTopology. A `oneshot` run sends nothing instead, since another worker may own that
/// object.
pub async fn follow(
    flags: TopologyFlags,
    host: Host,
    kubelet_dir: &Path,
    device_plugin_dir: &Path,
    state_dir: &Path,
    oneshot: bool,
    metrics: TopologyMetrics,
) -> Result<SideChannel, config_file::Error> {
    if !flags.topology {
        let off = v1::TopologyReport {
            state: Some(State::Off(v1::TopologyOff {})),
            warnings: Vec::new(),
        };
        return Ok(watch::channel((!oneshot).then_some(Kind::Topology(off))).1);
    }
    let source = ConfigSource::new(flags.topology_config, DEFAULT_CONFIG);
    let config = saved_config::follow::<TopologyConfig>(source, state_dir, "topology").await?;
    let interval = flags.topology_interval.positive();
    let notifier = Notifier::new(
        kubelet_dir,
        device_plugin_dir,
        interval.map(|it| it.max(MIN_INTERVAL)),
    );
    let scanner = TopologyScanner::new(
        host,
        kubelet_dir,
        config,
        policy::follow(flags.policy, kubelet_dir.join("config.yaml")),
        metrics,
    );
    let (sender, reports) = watch::channel(None);
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            () = scanner.run(notifier, &sender) => {}
        }
    });
    Ok(reports)
}
