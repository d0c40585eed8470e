//! x86-64: turns the answers of CPUID into flags and a model. Only [`native`] touches hardware.

mod flags;
mod leaves;
mod model;
mod native;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use leaves::{Leaves, Lookup, bit};
pub use native::native;

use super::{CpuModel, attributes};
use crate::features::FeatureSet;

/// All that CPUID contributes to the `cpu.*` sets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub model: CpuModel,
    pub flags: BTreeSet<&'static str>,
    pub rdt: BTreeSet<&'static str>,
    /// 0 without AVX10.
    pub avx10_version: u32,
    /// Memory set aside for SGX enclaves. Firmware sets none aside if SGX is switched off.
    pub epc_bytes: u64,
    /// The nominal base frequency, or 0 if the CPU does not say.
    pub base_mhz: u32,
}

impl Cpu {
    /// `xcr0` says which registers the kernel saves, and so which ones programs may use.
    pub fn decode(cpuid: Lookup, xcr0: u64) -> Self {
        let leaves = Leaves::new(cpuid);
        let model = model::decode(&leaves);
        let flags = flags::decode(&leaves, &model, xcr0);
        let [_, avx10, ..] = leaves.get_if(flags.contains("AVX10"), 0x24, 0);
        let [base_mhz, ..] = leaves.get(0x16, 0);
        Self {
            rdt: rdt(&leaves),
            avx10_version: avx10 & 0xff,
            epc_bytes: epc_bytes(&leaves, flags.contains("SGX")),
            base_mhz,
            model,
            flags,
        }
    }

    /// Adds another core of the same machine. A flag counts if any core has it: NFD reports
    /// whichever core it starts on, and none of its labels may go.
    fn merge(mut self, core: Self) -> Self {
        self.flags.extend(core.flags);
        self.rdt.extend(core.rdt);
        self.avx10_version = self.avx10_version.max(core.avx10_version);
        // Against a small core's frequency, every large core would look sped up by Speed Select.
        self.base_mhz = self.base_mhz.max(core.base_mhz);
        self
    }

    /// The set `cpu.cpuid`.
    pub fn cpuid_set(&self) -> FeatureSet {
        let version = (self.avx10_version > 0).then_some(("AVX10_VERSION", self.avx10_version));
        FeatureSet {
            flags: Some(std::sync::Arc::new(self.flags.iter().collect())),
            attributes: Some(attributes(version).into()),
            instances: None,
        }
    }
}

fn rdt(leaves: &Leaves) -> BTreeSet<&'static str> {
    let [_, features, ..] = leaves.get(7, 0);
    let [.., monitored] = leaves.get_if(bit(features, 12), 0xf, 0);
    let [.., l3_events] = leaves.get_if(bit(monitored, 1), 0xf, 1);
    let [_, allocated, ..] = leaves.get_if(bit(features, 15), 0x10, 0);
    present([
        ("RDTMON", bit(monitored, 1)),
        ("RDTCMT", bit(l3_events, 0)),
        ("RDTMBM", bit(l3_events, 1) && bit(l3_events, 2)),
        ("RDTL3CA", bit(allocated, 1)),
        ("RDTL2CA", bit(allocated, 2)),
        ("RDTMBA", bit(allocated, 3)),
    ])
    .collect()
}

/// The sum of the enclave page cache's sections, of which there are at most eight.
fn epc_bytes(leaves: &Leaves, has_sgx: bool) -> u64 {
    (2..10)
        .map(|subleaf| leaves.get_if(has_sgx, 0x12, subleaf))
        .map(|[eax, _, ecx, edx]| {
            let size = u64::from(edx & 0xf_ffff) << 32 | u64::from(ecx & !0xfff);
            (eax & 0xf, size)
        })
        .take_while(|&(kind, _)| kind != 0)
        .filter_map(|(kind, size)| (kind == 1).then_some(size))
        .sum()
}

/// The names whose condition holds.
fn present<const N: usize>(names: [(&'static str, bool); N]) -> impl Iterator<Item = &'static str> {
    names
        .into_iter()
        .filter_map(|(name, holds)| holds.then_some(name))
}
