//! The `cpu.*` sets and their labels, on x86-64 and arm64.
//!
//! [`x86`] and [`arm64`] decode registers, and build on every architecture. The other modules add
//! what sysfs says.

mod arm64;
mod info;
mod labels;
mod power;
mod rdt;
mod security;
mod sysfs;
#[cfg(test)]
mod tests;
mod topology;
mod x86;

use std::{env::consts::ARCH, io, path::Path};

use labels::labels;

use super::{
    read_result::ReadResult,
    source::{FeatureSource, ReadContext, SetReader},
};
use crate::{
    features::{Attributes, FeatureSet},
    files::dir::ReadError,
};

pub const SOURCE: FeatureSource = FeatureSource {
    name: "cpu",
    sets: &[
        SetReader::new("cpu.coprocessor", read),
        SetReader::new("cpu.cpuid", read),
        SetReader::in_sysfs("cpu.cstate", read),
        SetReader::in_sysfs("cpu.info", read),
        SetReader::new("cpu.model", read),
        SetReader::in_sysfs("cpu.pstate", read),
        SetReader::in_sysfs("cpu.rdt", read),
        SetReader::in_sysfs("cpu.security", read),
        SetReader::in_sysfs("cpu.sst", read),
        SetReader::in_sysfs("cpu.topology", read),
    ],
    labels: |features, config| labels(features, &config.sources.cpu),
};

/// Registers are always this machine's, whatever the host root.
#[expect(clippy::unnecessary_wraps, reason = "every set's reader has this type")]
fn read(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let processor = match ARCH {
        "x86_64" => Processor::X86(x86::native()),
        "aarch64" => Processor::Arm64(arm64::Hwcaps::native()),
        _ => Processor::Unsupported,
    };
    Ok(match processor.set(context.set, &context.root.path()) {
        Ok(set) => set.into(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => ReadResult::Missing {
            reason: error.to_string(),
            otherwise: Some(FeatureSet::of_attributes(Attributes::new()).into()),
        },
        Err(error) => ReadResult::Failed(error.to_string()),
    })
}

#[derive(Clone, Copy)]
enum Processor<'a> {
    X86(&'a x86::Cpu),
    Arm64(arm64::Hwcaps),
    Unsupported,
}

impl Processor<'_> {
    /// A file that is not there leaves its element out. Any other failure is an error that names
    /// the path. It is of kind [`io::ErrorKind::NotFound`] only if something that every machine has
    /// is missing, as when sysfs is not mounted.
    fn set(self, name: &str, root: &Path) -> io::Result<FeatureSet> {
        let attributes = match (name, self) {
            ("cpu.cpuid", _) => return self.cpuid(),
            ("cpu.model", _) => self.model(root)?.into_attributes(),
            ("cpu.info", _) => info::read(root)?,
            ("cpu.topology", _) => topology::read(root)?,
            ("cpu.cstate", Self::X86(_)) => power::cstate(root)?,
            ("cpu.pstate", Self::X86(_)) => power::pstate(root)?,
            ("cpu.rdt", Self::X86(cpu)) => rdt::read(root, cpu)?,
            ("cpu.security", Self::X86(cpu)) => security::read(root, cpu)?,
            ("cpu.sst", Self::X86(cpu)) => power::sst(root, cpu)?,
            // Another architecture's set. Rules tell an empty one from one that is missing.
            _ => Attributes::new(),
        };
        Ok(FeatureSet::of_attributes(attributes))
    }

    fn cpuid(self) -> io::Result<FeatureSet> {
        match self {
            Self::X86(cpu) => Ok(cpu.cpuid_set()),
            Self::Arm64(hwcaps) => hwcaps.flags().map(FeatureSet::of_flags),
            Self::Unsupported => Err(unsupported()),
        }
    }

    fn model(self, root: &Path) -> io::Result<CpuModel> {
        match self {
            Self::X86(cpu) => Ok(cpu.model.clone()),
            Self::Arm64(hwcaps) => arm64::read_model(root, hwcaps),
            Self::Unsupported => Err(unsupported()),
        }
    }
}

fn unsupported() -> io::Error {
    io::Error::new(
        io::ErrorKind::Unsupported,
        format!("CPU flags and models are read on x86-64 and arm64 only, not on {ARCH}"),
    )
}

/// The set `cpu.model`.
#[derive(Clone, Debug, PartialEq, Eq)]
struct CpuModel {
    vendor: Option<&'static str>,
    family: u32,
    id: u32,
    hypervisor: Option<String>,
}

impl CpuModel {
    fn into_attributes(self) -> Attributes {
        attributes([
            ("vendor_id", self.vendor.unwrap_or("VendorUnknown")),
            ("family", &self.family.to_string()),
            ("id", &self.id.to_string()),
            ("hypervisor", self.hypervisor.as_deref().unwrap_or("none")),
        ])
    }
}

fn attributes<'a, V: ToString>(pairs: impl IntoIterator<Item = (&'a str, V)>) -> Attributes {
    pairs
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value.to_string()))
        .collect()
}
