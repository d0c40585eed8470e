//! Reads what a machine has, and says which labels follow from it.
//!
//! A source that fails is unknown, not absent. So each pass has three steps: a [`source`] or a
//! [`dropin`] folder is read, the result is weighed against what was last known ([`recall`]), and
//! [`compose`] makes one report of all findings. [`scan_with`] does that once, with nothing remembered;
//! [`follow()`] keeps doing it.

mod compose;
mod cpu;
mod custom;
mod devices;
pub(super) mod dropin;
mod fake;
mod feed;
mod follow;
mod kconfig;
mod kernel;
mod labels;
mod local;
mod memory;
pub(super) mod mistakes;
mod network;
mod outcome;
mod pci;
mod recall;
mod source;
mod storage;
mod system;
#[cfg(test)]
mod tests;
mod uevent;
mod usb;

use std::path::{Path, PathBuf};

use tokio::time::Instant;

pub use self::{
    compose::Findings, cpu::Config as CpuConfig, devices::Config as DevicesConfig,
    fake::Config as FakeConfig, follow::follow, kernel::Config as KernelConfig, pci::Pci, usb::Usb,
};
use self::{
    compose::compose,
    custom::RuleFile,
    dropin::{Boot, Content, Folder, Known, Listing, Saved},
    local::FeatureFile,
    recall::LastGood,
    source::Source,
};
use super::config::WorkerConfig;
use crate::features::{Features, Report};

/// The sources that are built in, unlike `local` and `custom`, which read users' files.
const SOURCES: &[Source] = &[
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
    scan_with(host, config, Findings::default())
}

/// One blocking pass, with nothing remembered.
pub fn scan_with(host: &Host, config: &WorkerConfig, gpus: Findings) -> Report {
    let read = |source: &Source| {
        let attempts = source.read(host, config, &Features::default());
        LastGood::default().weigh(attempts, Path::new(""))
    };
    let sources = SOURCES.iter().filter(|s| config.core.reads(s.name));
    let mut findings: Vec<Findings> = sources.map(read).collect();
    findings.extend(scan_folder::<FeatureFile>(host, config));
    findings.extend(scan_folder::<RuleFile>(host, config));
    findings.push(gpus);
    compose(SOURCES, &findings, config, Ok(()))
}

fn scan_folder<T: Content>(host: &Host, config: &WorkerConfig) -> Option<Findings> {
    T::is_on(config).then(|| {
        let (path, now) = (T::folder(host), Instant::now());
        let listing = Listing::<T>::read(&path, &Known::new());
        Folder::new(path, Saved::new(), now).weigh(listing, Path::new(""), now)
    })
}
