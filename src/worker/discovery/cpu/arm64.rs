//! arm64: flags from the kernel's hardware capabilities, and the model from `MIDR_EL1`.

use std::{collections::BTreeSet, io, path::Path};

use super::{CpuModel, sysfs};

/// `AT_HWCAP`, from bit 0.
#[rustfmt::skip]
const HWCAP: [&str; 32] = [
    "FP", "ASIMD", "EVTSTRM", "AES", "PMULL", "SHA1", "SHA2", "CRC32",
    "ATOMICS", "FPHP", "ASIMDHP", "CPUID", "ASIMDRDM", "JSCVT", "FCMA", "LRCPC",
    "DCPOP", "SHA3", "SM3", "SM4", "ASIMDDP", "SHA512", "SVE", "ASIMDFHM",
    "DIT", "USCAT", "ILRCPC", "FLAGM", "SSBS", "SB", "PACA", "PACG",
];

/// `AT_HWCAP2`, from bit 0.
#[rustfmt::skip]
const HWCAP2: [&str; 34] = [
    "DCPODP", "SVE2", "SVEAES", "SVEPMULL", "SVEBITPERM", "SVESHA3", "SVESM4", "FLAGM2",
    "FRINT", "SVEI8MM", "SVEF32MM", "SVEF64MM", "SVEBF16", "I8MM", "BF16", "DGH",
    "RNG", "BTI", "MTE", "ECV", "AFP", "RPRES", "MTE3", "SME",
    "SMEI16I64", "SMEF64F64", "SMEI8I32", "SMEF16F32", "SMEB16F32", "SMEF32F32", "SMEFA64", "WFXT",
    "EBF16", "SVEEBF16",
];

/// Set in `AT_HWCAP` if the kernel lets programs see the identification registers.
const HWCAP_CPUID: u64 = 1 << 11;

/// Vendors by MIDR's implementer code.
#[rustfmt::skip]
const IMPLEMENTERS: [(u32, &str); 13] = [
    (0x41, "ARM"), (0x42, "Broadcom"), (0x43, "Cavium"), (0x44, "DEC"), (0x46, "Fujitsu"),
    (0x49, "Infineon"), (0x4d, "Motorola"), (0x4e, "NVIDIA"), (0x50, "AMCC"), (0x51, "Qualcomm"),
    (0x56, "Marvell"), (0x69, "Intel"), (0xc0, "Ampere"),
];

/// `AT_HWCAP` and `AT_HWCAP2`. The kernel sets only what every core has.
#[derive(Clone, Copy)]
pub struct Hwcaps(pub u64, pub u64);

impl Hwcaps {
    pub fn native() -> Self {
        let (first, second) = rustix::param::linux_hwcap();
        Self(first as u64, second as u64)
    }

    /// Every CPU has some capability, so none at all means that they could not be read.
    fn require(self) -> io::Result<()> {
        if self.0 == 0 {
            return Err(io::Error::other("the process was given no AT_HWCAP"));
        }
        Ok(())
    }

    pub fn flags(self) -> io::Result<BTreeSet<String>> {
        self.require()?;
        Ok([(self.0, &HWCAP[..]), (self.1, &HWCAP2[..])]
            .into_iter()
            .flat_map(|(word, names)| {
                (0..)
                    .zip(names)
                    .filter(move |(bit, _)| word >> bit & 1 == 1)
            })
            .map(|(_, &name)| name.to_owned())
            .collect())
    }
}

/// The model of the first online CPU. Big and little cores differ, so the register of the core
/// that happens to run this code would change from one pass to the next.
pub fn read_model(root: &Path, hwcaps: Hwcaps) -> io::Result<CpuModel> {
    hwcaps.require()?;
    if hwcaps.0 & HWCAP_CPUID == 0 {
        return Ok(model(0));
    }
    let cpus = root.join(sysfs::SYSTEM_CPU);
    for cpu in sysfs::numbered(&cpus, "cpu")? {
        let path = cpu.join("regs/identification/midr_el1");
        if let Some(text) = sysfs::text(&path)? {
            return u32::from_str_radix(text.trim_start_matches("0x"), 16)
                .map(model)
                .map_err(|_| sysfs::not_a_number(&path, &text));
        }
    }
    let cause = "no CPU has regs/identification/midr_el1";
    Err(sysfs::failure(io::ErrorKind::NotFound, &cpus, cause))
}

fn model(midr: u32) -> CpuModel {
    let implementer = IMPLEMENTERS.iter().find(|&&(code, _)| code == midr >> 24);
    CpuModel {
        vendor: implementer.map(|&(_, name)| name),
        // Variant and architecture; part number and revision.
        family: midr >> 16 & 0xff,
        id: midr & 0xffff,
        hypervisor: None,
    }
}
