//! Reads what a machine has, and says which labels follow from it.
//!
//! A source that fails is unknown, not absent. So each pass has three steps: a [`source`] or a
//! [`dropin`] folder is read, [`last_good`] values replace what could not be read, and [`compose`]
//! makes one report of all findings. [`scan_with`] does that once, with no saved state;
//! [`follow()`] keeps doing it.

mod compose;
mod cpu;
mod custom;
mod dropin;
mod fake;
mod findings;
mod follow;
mod kconfig;
mod kernel;
mod labels;
mod last_good;
mod local;
mod memory;
mod network;
mod pci;
mod read_result;
mod source;
mod storage;
mod system;
mod task;
#[cfg(test)]
mod tests;
mod uevent;

pub use self::{custom::check_rule_file, local::check_feature_file};
mod usb;

use std::path::{Path, PathBuf};

use tokio::time::Instant;

use self::{
    compose::compose,
    custom::RuleFile,
    dropin::{Boot, DropInFile, DropInFolder, FolderLocation, KnownTexts, Listing, SavedTexts},
    findings::Findings,
    last_good::LastGoodSets,
    local::FeatureFile,
    source::FeatureSource,
};
use super::config::WorkerConfig;
use crate::{
    devices::DeviceFindings,
    features::{Features, Report},
};

pub use self::follow::{ReportUpdates, follow};

/// The sources that are built in, unlike `local` and `custom`, which read users' files.
const SOURCES: &[FeatureSource] = &[
    cpu::SOURCE,
    fake::SOURCE,
    kernel::SOURCE,
    memory::SOURCE,
    network::SOURCE,
    pci::SOURCE,
    storage::SOURCE,
    system::SOURCE,
    usb::SOURCE,
];

/// Where a machine's files are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// Stands for `/` in every default path, and in the links that are met there.
    pub root: PathBuf,
    /// `features.d`, used as it is. `custom.d` is beside it.
    pub features_dir: PathBuf,
    /// A second folder of custom rules, which need not be the host's. It is used as it is.
    pub extra_custom_dir: Option<PathBuf>,
    pub node_name: String,
}

impl Host {
    /// `None` if it cannot be read.
    pub fn boot_id(&self) -> Option<String> {
        Boot::read(&self.root).id
    }
}

#[cfg(test)]
fn scan(host: &Host, config: &WorkerConfig) -> Report {
    scan_with(host, config, Vec::new())
}

/// One blocking pass, with nothing remembered.
pub fn scan_with(host: &Host, config: &WorkerConfig, devices: Vec<DeviceFindings>) -> Report {
    let read = |source: &FeatureSource| {
        let attempts = source.read(host, config, &Features::default());
        LastGoodSets::default().update(attempts, Path::new(""))
    };
    let sources = SOURCES.iter().filter(|s| config.core.reads(s.name));
    let mut findings: Vec<Findings> = sources.map(read).collect();
    findings.extend(scan_folders::<FeatureFile>(host, config));
    findings.extend(scan_folders::<RuleFile>(host, config));
    findings.push(Findings::of_devices(devices));
    compose(SOURCES, &findings, config, Ok(()))
}

fn scan_folders<T: DropInFile>(host: &Host, config: &WorkerConfig) -> Vec<Findings> {
    if !T::is_on(config) {
        return Vec::new();
    }
    let scan = |FolderLocation { path, .. }| {
        let (listing, now) = (
            Listing::<T>::read(&path, &KnownTexts::new()),
            Instant::now(),
        );
        DropInFolder::new(path, SavedTexts::new(), now).update(listing, Path::new(""), now)
    };
    T::folders(host).into_iter().map(scan).collect()
}
