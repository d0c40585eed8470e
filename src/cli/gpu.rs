//! `nodemark gpu`, which runs on a node and needs neither a master nor a worker.

use std::{fs, path::PathBuf};

use anyhow::{anyhow, bail, ensure};

use super::output::{self, Format};
use crate::{
    devices::{
        GpuProviders,
        status::{FaultStatus, GpuStatus},
    },
    features::names,
    files::{root::check_host_root, state::STATE_DIR},
};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: GpuCommand,
    /// Folder that stands for the machine's /, in front of every default host path
    #[arg(long, value_name = "DIR", default_value = "/", global = true)]
    host_root: PathBuf,
    /// The worker's --state-dir [default: /var/lib/nodemark, under --host-root]
    #[arg(long, value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,
    /// The node whose state to use [default: the only one in --state-dir]
    #[arg(long, value_name = "NAME", value_parser = names::parse_dns_name, global = true)]
    node_name: Option<String>,
    /// How to print
    #[arg(
        long,
        short,
        value_name = "FORMAT",
        default_value = "text",
        global = true
    )]
    output: Format,
}

#[derive(Debug, clap::Subcommand)]
enum GpuCommand {
    /// Probe the GPUs, and show their health and their faults
    Status(GpuProviders),
    /// Clear recorded faults, and forget GPUs that were removed from the machine
    Clear {
        /// The UUID of a GPU or a MIG device, a PCI address, or an RDMA port such as mlx5_0/1 [default: all GPUs]
        #[expect(clippy::doc_markdown, reason = "this is help text")]
        uuid: Option<String>,
    },
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let host_root = &options.host_root;
    check_host_root(host_root)?;
    match &options.command {
        GpuCommand::Status(providers) => {
            let state_dir = options.state_dir(providers)?;
            let status = providers.status(host_root, &state_dir).await;
            let status = status.map_err(|error| anyhow!(error))?;
            if !status.devices.is_empty() && !providers.has_state(&state_dir) {
                output::warn(format!(
                    "no worker has recorded a GPU in {}, so its faults are not shown; check --host-root and --state-dir",
                    state_dir.display()
                ));
            }
            print_status(status, options.output)
        }
        GpuCommand::Clear { uuid } => {
            let providers = GpuProviders::with_default_flags()?;
            let state_dir = options.state_dir(&providers)?;
            ensure!(
                providers.has_state(&state_dir),
                "no worker has recorded a GPU in {}; check --host-root, --state-dir and --node-name",
                state_dir.display()
            );
            let faults = providers
                .clear_faults(host_root, &state_dir, uuid.as_deref())
                .await;
            print_cleared(faults.map_err(|error| anyhow!(error))?, options.output)
        }
    }
}

impl Options {
    /// Finds this node's folder in the state folder, which has one for each node.
    fn state_dir(&self, providers: &GpuProviders) -> anyhow::Result<PathBuf> {
        let all = self
            .state_dir
            .clone()
            .unwrap_or_else(|| self.host_root.join(STATE_DIR));
        if let Some(node) = &self.node_name {
            return Ok(all.join(node));
        }
        let entries = fs::read_dir(&all).into_iter().flatten().flatten();
        let mut nodes = entries
            .map(|entry| entry.path())
            .filter(|it| providers.has_state(it));
        match (nodes.next(), nodes.next()) {
            (only, None) => Ok(only.unwrap_or(all)),
            _ => bail!(
                "{} holds the GPUs of several nodes; pick one with --node-name",
                all.display()
            ),
        }
    }
}

fn print_status(status: GpuStatus, format: Format) -> anyhow::Result<()> {
    if format == Format::Json {
        return output::print_json(&status);
    }
    status.warnings.iter().for_each(output::warn);
    if status.devices.is_empty() && status.faults.is_empty() {
        return output::print(&format!(
            "This machine has no {} GPU.",
            status.vendors.join(" or ")
        ));
    }
    let rows = status.devices.iter().map(|device| {
        let health = device.reason.as_deref().unwrap_or("healthy");
        let cordon = if device.cordoned { ", cordoned" } else { "" };
        [
            device.index.clone(),
            device.uuid.clone(),
            device.name.clone(),
            device.bus_id.clone(),
            format!("{health}{cordon}"),
        ]
    });
    let head = ["INDEX", "UUID", "MODEL", "BUS", "HEALTH"].map(str::to_owned);
    let mut text = output::table([head].into_iter().chain(rows));
    if !status.faults.is_empty() {
        let rows = status.faults.into_iter().map(|fault| {
            let since = format!("{:.0}", fault.first_seen);
            [
                fault.device,
                fault.reason,
                since,
                fault.repair.unwrap_or_default().into(),
                fault.cleared_by.unwrap_or_default().into(),
            ]
        });
        let head = ["DEVICE", "FAULT", "SINCE", "REPAIR", "CLEARED BY"].map(str::to_owned);
        text = format!(
            "{text}\n\n{}",
            output::table([head].into_iter().chain(rows))
        );
    }
    output::print(&text)
}

fn print_cleared(faults: Vec<FaultStatus>, format: Format) -> anyhow::Result<()> {
    if format == Format::Json {
        return output::print_json(&serde_json::json!({ "cleared": faults }));
    }
    if faults.is_empty() {
        return output::print("There was no fault to clear.");
    }
    let rows = faults
        .into_iter()
        .map(|fault| ["cleared".into(), fault.device, fault.reason]);
    output::print(&output::table(rows))
}
