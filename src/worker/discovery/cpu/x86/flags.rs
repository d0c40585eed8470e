//! Works out the flags: those in the table, and the few that take more than one bit.

use std::collections::BTreeSet;

use super::{
    CpuModel,
    leaves::{EXTENDED, HYPERVISOR, Leaves, bit, signature},
    present,
    table::{LEVELS, Needs, ROWS},
};

/// The bits of XCR0 for the XMM and YMM registers.
const AVX_STATE: u64 = 0b0000_0110;
/// Those, and the bits for the mask and ZMM registers.
const AVX512_STATE: u64 = 0b1110_0110;

/// The events of the fixed performance counters, in the counters' order.
const FIXED_COUNTERS: [&str; 4] = [
    "PMU_FIXEDCOUNTER_INSTRUCTIONS",
    "PMU_FIXEDCOUNTER_CYCLES",
    "PMU_FIXEDCOUNTER_REFCYCLES",
    "PMU_FIXEDCOUNTER_TOPDOWN_SLOTS",
];

pub fn decode(leaves: &Leaves, model: &CpuModel, xcr0: u64) -> BTreeSet<&'static str> {
    let mut flags = BTreeSet::new();
    if !leaves.has(1) {
        return flags;
    }
    let [_, _, features, _] = leaves.get(1, 0);
    let [xsave, osxsave, avx, fma] = [26, 27, 28, 12].map(|index| bit(features, index));
    let saves = |state| xsave && osxsave && xcr0 & state == state;

    for &(leaf, subleaf, register, needs, bits) in ROWS {
        let valid = match needs {
            Needs::Nothing => true,
            Needs::Flag(flag) => flags.contains(flag),
            Needs::Avx => avx && saves(AVX_STATE),
            Needs::Avx512 => saves(AVX512_STATE),
            Needs::Amd => model.vendor == Some("AMD"),
        };
        let value = leaves.get_if(valid, leaf, subleaf)[register as usize];
        let set = bits.iter().filter(|&&(index, _)| bit(value, index));
        flags.extend(set.map(|&(_, name)| name));
    }

    let [_, key_locker, ..] = leaves.get_if(flags.contains("KEYLOCKER"), 0x19, 0);
    flags.extend(present([
        ("AVXSLOW", flags.contains("AVX") && has_slow_avx(model)),
        ("FMA3", fma && osxsave),
        ("HTT", has_sibling_threads(leaves, model)),
        ("KEYLOCKERW", bit(key_locker, 0) && bit(key_locker, 2)),
        ("TDX_GUEST", is_tdx_guest(leaves)),
        ("TSA_L1_NO", is_immune_to_tsa(model)),
        ("TSA_SQ_NO", is_immune_to_tsa(model)),
    ]));
    flags.extend(fixed_counters(leaves));

    if flags.contains("SYSCALL") || flags.contains("SYSEE") {
        for (level, needs) in LEVELS {
            if !needs.iter().all(|flag| flags.contains(flag)) {
                break;
            }
            flags.insert(level);
        }
    }
    flags
}

/// Before Haswell and before Zen 2.
fn has_slow_avx(model: &CpuModel) -> bool {
    match model.vendor {
        Some("Intel") => model.family == 6 && model.id < 0x3c,
        Some("AMD") => (model.family, model.id) < (0x17, 0x31),
        _ => false,
    }
}

/// AMD's CPUs that transient scheduler attacks do not affect, but that have no bit to say so.
fn is_immune_to_tsa(model: &CpuModel) -> bool {
    model.vendor == Some("AMD")
        && matches!(
            (model.family, model.id),
            (..=0x18, _) | (0x1a, ..=0x4f | 0x60..=0x7f)
        )
}

/// The HTT bit alone is also set by CPUs with several cores of one thread each.
fn has_sibling_threads(leaves: &Leaves, model: &CpuModel) -> bool {
    let [_, counts, _, features] = leaves.get(1, 0);
    if !bit(features, 28) || !leaves.has(4) {
        return false;
    }
    let threads = leaves.get(0xb, 0)[1] & 0xffff;
    match model.vendor {
        Some("Intel") if !leaves.has(0xb) => {
            let cores = (leaves.get(4, 0)[0] >> 26) + 1;
            (counts >> 16 & 0xff) / cores > 1
        }
        Some("AMD") if leaves.has(0xb) && threads == 0 && model.family >= 0x17 => {
            let topology = EXTENDED + 0x1e;
            !leaves.has(topology) || leaves.get(topology, 0)[1] & 0xff00 != 0
        }
        Some("Intel" | "AMD") => threads > 1,
        _ => false,
    }
}

fn is_tdx_guest(leaves: &Leaves) -> bool {
    /// Hyper-V hides TDX's own leaf, and gives this as the kind of isolation.
    const HYPER_V_TDX: u32 = 0xbe3;
    let [_, isolation, ..] = leaves.get_if(leaves.has(0x20), HYPERVISOR + 0xc, 0);
    let [_, ebx, ecx, edx] = leaves.get(0x21, 0);
    isolation == HYPER_V_TDX || signature([ebx, edx, ecx]) == b"IntelTDX    "
}

fn fixed_counters(leaves: &Leaves) -> impl Iterator<Item = &'static str> {
    let [eax, unavailable, _, edx] = leaves.get(0xa, 0);
    let (version, count) = (eax & 0xff, edx & 0x1f);
    let available = match (version, unavailable, count) {
        (1.., 1.., _) => !unavailable,
        (2.., 0, 3) => 0b0111,
        (2.., 0, 4) => 0b1111,
        _ => 0,
    };
    (0..)
        .zip(FIXED_COUNTERS)
        .filter_map(move |(index, name)| bit(available, index).then_some(name))
}
