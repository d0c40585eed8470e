//! Offers Intel's FPGAs under their real names, which the master's webhook gives to pods.

mod hook;
mod mode;
mod resources;
mod sysfs;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use self::{mode::ModeSelector, resources::FpgaDevice, sysfs::Board};
use super::{
    provider::{Provider, ProviderContext, ProviderError, ProviderOutputs, WorkerMode},
    resource::{Offer, Resources},
};
use crate::{
    api::{fpga::Mode, v1::NodeSettings},
    files::blocking::BlockingTask,
    text::escape,
};

/// sysfs raises no event when a port is programmed, so it is polled.
const SCAN_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, clap::Args)]
#[group(id = "fpga")]
pub struct FpgaProvider {
    /// How FPGAs are offered, unless the Node's annotation fpga.intel.com/device-plugin-mode sets the mode
    #[arg(
        long = "fpga-mode",
        id = "fpga_mode",
        value_name = "MODE",
        default_value = "af"
    )]
    mode: Mode,
}

#[tonic::async_trait]
impl Provider for FpgaProvider {
    async fn start(&self, context: ProviderContext) -> Result<ProviderOutputs, ProviderError> {
        let start = || {
            offer(
                self,
                &context.host_root,
                &context.state_dir,
                context.node_settings,
            )
        };
        Ok(ProviderOutputs {
            offer: (context.worker_mode == WorkerMode::Serve).then(start),
            ..ProviderOutputs::default()
        })
    }
}

/// Follows the FPGAs for as long as the offer is held.
fn offer(
    options: &FpgaProvider,
    host_root: &Path,
    state_dir: &Path,
    node_settings: watch::Receiver<Option<NodeSettings>>,
) -> Offer {
    let selector = ModeSelector::open(
        options.mode,
        state_dir.join("fpga/mode.json"),
        node_settings,
    );
    let host_root = host_root.to_owned();
    let (sender, offer) = watch::channel(Resources::new());
    tokio::spawn(async move {
        tokio::select! {
            () = async { follow(selector.await, &host_root, &sender).await } => {}
            () = sender.closed() => {}
        }
    });
    offer
}

async fn follow(mut selector: ModeSelector, host_root: &Path, sender: &watch::Sender<Resources>) {
    selector.wait_for_settings().await;
    loop {
        let mode = selector.mode();
        info!(%mode, "looking for FPGAs");
        tokio::select! {
            () = offer_in(mode, host_root, sender) => {}
            () = selector.changed() => {}
        }
    }
}

async fn offer_in(mode: Mode, host_root: &Path, sender: &watch::Sender<Resources>) {
    let (mut scan, mut task) = (FpgaScan::default(), BlockingTask::default());
    // The first scan replaces the offer of the previous mode, even if it fails.
    let mut offered = None;
    loop {
        let (root, last) = (host_root.to_owned(), scan.boards.clone());
        let warned = std::mem::take(&mut scan.problems);
        match task.run(move || FpgaScan::new(&root, mode, last)).await {
            Ok(new) => scan = new,
            Err(error) => scan.problems = [error.to_string()].into(),
        }
        for problem in scan.problems.difference(&warned) {
            let cause = escape(problem);
            warn!(
                cause,
                "cannot read or prepare an FPGA; it becomes unhealthy if this lasts"
            );
        }
        if offered.as_ref() != Some(&scan.fpga_devices) {
            sender.send_replace(resources::group(&scan.fpga_devices));
            offered = Some(scan.fpga_devices.clone());
        }
        sleep(SCAN_INTERVAL).await;
    }
}

/// The result of one scan of the host.
#[derive(Default)]
struct FpgaScan {
    /// By folder in sysfs.
    boards: BTreeMap<PathBuf, Board>,
    fpga_devices: Vec<FpgaDevice>,
    problems: BTreeSet<String>,
}

impl FpgaScan {
    /// Scans the host, and blocks. A board that cannot be read keeps its values from `last`, and
    /// does not affect the other boards.
    fn new(host_root: &Path, mode: Mode, mut last: BTreeMap<PathBuf, Board>) -> Self {
        let mut scan = Self::default();
        for board in last.values_mut() {
            board.failed_scans = board.failed_scans.saturating_add(1);
        }
        match sysfs::scan(host_root, mode) {
            Ok(found) => {
                for (folder, result) in found {
                    match result {
                        Ok(board) => scan.boards.extend([(folder, board)]),
                        Err(error) => {
                            scan.problems.insert(error.to_string());
                            scan.boards.extend(last.remove_entry(&folder));
                        }
                    }
                }
            }
            Err(error) => {
                scan.problems.insert(error.to_string());
                scan.boards = last;
            }
        }
        scan.fpga_devices = resources::fpga_devices(scan.boards.values(), mode);
        if mode == Mode::Region {
            for fpga in &mut scan.fpga_devices {
                if let Err(cause) = hook::write_spec(host_root, &fpga.device.id) {
                    scan.problems.insert(cause.clone());
                    (fpga.grant, fpga.device.healthy) = (Err(cause), false);
                }
            }
        }
        scan
    }
}
