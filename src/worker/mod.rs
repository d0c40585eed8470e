//! The part that runs on every node: it finds out what the machine has, and tells the master.

mod changes;
pub mod config;
pub mod discovery;
mod errand;
mod health;
mod notifier;
pub mod plugins;
mod reporter;
mod saved_config;
mod store;
pub mod topology;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::info;

use self::{
    config::WorkerConfig,
    discovery::Host,
    health::Health,
    plugins::nvidia::{self, Role},
    reporter::{Link, ReportError, Reporter},
};
use crate::{
    files::config::{self as config_file, GoDuration, Source},
    ops::{
        VERSION, http,
        listener::{ListenAddress, ListenError, Listener},
    },
    rules::names,
};

const DEFAULT_CONFIG: &str = "/etc/kubernetes/node-feature-discovery/nfd-worker.conf";
const FEATURES_DIR: &str = "etc/kubernetes/node-feature-discovery/features.d";
const KUBELET_DIR: &str = "var/lib/kubelet";
pub const STATE_DIR: &str = "var/lib/nodemark";

/// Which machine to look at, and how. The offline commands take these too.
#[derive(Debug, clap::Args)]
pub struct HostFlags {
    /// Folder that stands for the machine's /, in front of every default host path
    #[arg(long, value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    /// Folder of feature files [default: NFD's features.d, under --host-root]
    #[arg(long, value_name = "DIR")]
    features_dir: Option<PathBuf>,
    /// The worker's config file [default: NFD's nfd-worker.conf, if it is there]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error("{0}; mend the config, or name another with --config")]
    Config(#[from] config_file::Error),
    #[error(transparent)]
    NvidiaConfig(#[from] nvidia::config::Error),
    #[error("{} is not a folder; set --host-root to where the machine's / is mounted", .0.display())]
    HostRoot(PathBuf),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Report(#[from] ReportError),
}

impl HostFlags {
    pub fn config(&self) -> Source {
        Source::new(self.config.clone(), DEFAULT_CONFIG)
    }

    /// A root that is not there would read as a machine that has nothing, so it is an error.
    pub fn host(&self, node_name: String) -> Result<Host, WorkerError> {
        if !self.host_root.is_dir() {
            return Err(WorkerError::HostRoot(self.host_root.clone()));
        }
        let features_dir = self.or_on_host(self.features_dir.as_deref(), FEATURES_DIR);
        Ok(Host {
            root: self.host_root.clone(),
            features_dir,
            node_name,
        })
    }

    fn or_on_host(&self, given: Option<&Path>, default: &str) -> PathBuf {
        given.map_or_else(|| self.host_root.join(default), Path::to_owned)
    }
}

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    link: Link,
    /// The Node that this worker speaks for; NODE_NAME sets it too
    #[arg(long, value_name = "NAME", value_parser = names::parse_dns_name)]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    node_name: String,
    #[command(flatten)]
    host: HostFlags,
    /// Where last good values are kept, in a folder for each node [default: /var/lib/nodemark, under --host-root]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The kubelet's folder, which holds its sockets [default: /var/lib/kubelet, under --host-root]
    #[arg(long, value_name = "DIR")]
    kubelet_dir: Option<PathBuf>,
    /// The kubelet's folder for device plugins, which its --root-dir does not move [default: device-plugins in --kubelet-dir]
    #[arg(long, value_name = "DIR")]
    device_plugin_dir: Option<PathBuf>,
    /// Where /healthz, /readyz and /metrics are served [default: nowhere]
    #[arg(long, value_name = "ADDRESS")]
    http_listen: Option<ListenAddress>,
    #[command(flatten)]
    plugins: plugins::Options,
    #[command(flatten)]
    topology: topology::TopologyFlags,
    /// Report as usual, but offer the kubelet nothing, and write only to --state-dir
    #[arg(long)]
    shadow: bool,
    /// Report once, and exit when the master has accepted
    #[arg(long)]
    oneshot: bool,
    /// How long --oneshot goes on trying
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    oneshot_timeout: GoDuration,
}

impl Options {
    fn role(&self) -> Role {
        match (self.oneshot, self.shadow) {
            (true, _) => Role::Once,
            (false, true) => Role::Shadow,
            (false, false) => Role::Serve,
        }
    }

    /// This node's folder.
    fn state_dir(&self) -> PathBuf {
        let all = self.host.or_on_host(self.state_dir.as_deref(), STATE_DIR);
        all.join(&self.node_name)
    }

    fn kubelet_dir(&self) -> PathBuf {
        self.host
            .or_on_host(self.kubelet_dir.as_deref(), KUBELET_DIR)
    }
}

/// Runs until `stop`, or with `--oneshot` until the report is accepted.
pub async fn run(options: Options, stop: CancellationToken) -> Result<(), WorkerError> {
    let host = options.host.host(options.node_name.clone())?;
    let state_dir = options.state_dir();
    let config =
        saved_config::follow::<WorkerConfig>(options.host.config(), &state_dir, "worker").await?;
    let listen = options.http_listen.filter(|_| !options.oneshot);
    let listener = listen
        .map(|address| Listener::bind(address, "--http-listen"))
        .transpose()?;
    let shadow = options.shadow.then_some(true);
    info!(
        version = VERSION,
        node = options.node_name,
        shadow,
        "starting"
    );

    let settings = watch::Sender::default();
    let gpus = match options.plugins.selection.nvidia() {
        None => nvidia::Outputs::default(),
        Some(flags) => {
            nvidia::start(nvidia::Setup {
                options: flags.clone(),
                host_root: host.root.clone(),
                state_dir: state_dir.clone(),
                relayed: settings.subscribe(),
                role: options.role(),
            })
            .await?
        }
    };
    let reports = discovery::follow(
        host.clone(),
        state_dir.clone(),
        config.clone(),
        gpus.findings,
    );
    let health = Arc::new(Health::new(
        reports.clone(),
        config.clone(),
        gpus.config_error,
    ));
    let _http = listener.map(|listener| {
        AbortOnDropHandle::new(tokio::spawn(http::serve(listener, health.clone())))
    });
    let _plugins = (options.role() == Role::Serve).then(|| {
        let (root, metrics) = (&options.host.host_root, health.plugins.clone());
        plugins::start(
            &options.plugins,
            &gpus.offer,
            &settings.subscribe(),
            root,
            &state_dir,
            (options.device_plugin_dir.clone())
                .unwrap_or_else(|| options.kubelet_dir().join("device-plugins")),
            metrics,
        )
    });

    let boot_id = host.boot_id();
    let (kubelet_dir, metrics) = (options.kubelet_dir(), health.topology.clone());
    let mut topology = topology::follow(
        options.topology,
        host,
        &kubelet_dir,
        &state_dir,
        options.oneshot,
        metrics,
    )
    .await?;
    let mut notes = vec![topology.clone()];
    // One look says nothing of how devices have fared.
    if !options.oneshot {
        notes.extend([gpus.health, gpus.list]);
    }

    let mut reporter = Reporter {
        link: options.link,
        node: options.node_name,
        boot_id,
        reports,
        notes,
        settings,
        config,
        health,
    };
    if options.oneshot {
        let patience = options.oneshot_timeout.positive().unwrap_or(Duration::MAX);
        let report = async {
            // Without `--topology`, this ends at once.
            drop(topology.wait_for(Option::is_some).await);
            reporter.report_once(patience).await?;
            if gpus.awaits_choice && reporter.has_news_from_settings().await {
                reporter.report_once(patience).await?;
            }
            Ok(())
        };
        stop.run_until_cancelled(report)
            .await
            .unwrap_or(Err(ReportError::Interrupted))?;
    } else if let Some(error) = stop.run_until_cancelled(reporter.report_for_ever()).await {
        return Err(error.into());
    }
    Ok(())
}
