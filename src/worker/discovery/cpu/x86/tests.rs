use std::collections::BTreeMap;

use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    leaves::{EXTENDED, HYPERVISOR, Registers},
    table::{LEVELS, Needs, ROWS},
    *,
};

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;
const ALL_STATE: u64 = 0xe7;

/// A CPU that has every leaf, all zeros until they are set.
#[derive(Clone)]
struct Chip(BTreeMap<(u32, u32), Registers>);

fn words(text: &str) -> [u32; 3] {
    let mut bytes = [0; 12];
    bytes[..text.len()].copy_from_slice(text.as_bytes());
    [0, 4, 8].map(|at| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()))
}

fn intel() -> Chip {
    Chip::new("GenuineIntel")
}

fn amd() -> Chip {
    Chip::new("AuthenticAMD")
}

impl Chip {
    fn new(vendor: &str) -> Self {
        let [ebx, edx, ecx] = words(vendor);
        Self(BTreeMap::new()).leaf(0, 0, [0x24, ebx, ecx, edx]).set(
            EXTENDED,
            0,
            EAX,
            EXTENDED + 0x21,
        )
    }

    fn leaf(mut self, leaf: u32, subleaf: u32, registers: Registers) -> Self {
        self.0.insert((leaf, subleaf), registers);
        self
    }

    fn set(mut self, leaf: u32, subleaf: u32, register: usize, value: u32) -> Self {
        self.0.entry((leaf, subleaf)).or_default()[register] = value;
        self
    }

    fn bits(mut self, leaf: u32, subleaf: u32, register: usize, bits: &[u8]) -> Self {
        for bit in bits {
            self.0.entry((leaf, subleaf)).or_default()[register] |= 1 << bit;
        }
        self
    }

    fn version(self, eax: u32) -> Self {
        self.set(1, 0, EAX, eax)
    }

    fn last_leaf(self, leaf: u32) -> Self {
        self.set(0, 0, EAX, leaf)
    }

    fn with_avx(self) -> Self {
        self.bits(1, 0, ECX, &[26, 27, 28])
    }

    fn under(&self, xcr0: u64) -> Cpu {
        let cpuid = |leaf, subleaf| self.0.get(&(leaf, subleaf)).copied().unwrap_or_default();
        Cpu::decode(&cpuid, xcr0)
    }

    fn cpu(&self) -> Cpu {
        self.under(ALL_STATE)
    }

    fn has(&self, flag: &str) -> bool {
        self.cpu().flags.contains(flag)
    }
}

fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().collect::<Vec<_>>().join(" ")
}

#[test]
fn family_and_id_take_their_extended_fields_only_where_those_apply() {
    for (chip, expected) in [
        (intel().version(0x0008_06f8), (Some("Intel"), 6, 143)),
        (amd().version(0x00a1_0f11), (Some("AMD"), 25, 17)),
        (
            Chip::new("  Shanghai  ").version(0x0013_07b0),
            (None, 7, 11),
        ),
    ] {
        let model = chip.cpu().model;
        assert_eq!((model.vendor, model.family, model.id), expected);
    }
}

#[test]
fn a_hypervisor_is_named_by_its_signature_and_only_if_its_bit_is_set() {
    for (signature, expected) in [
        ("KVMKVMKVM", "kvm"),
        ("Microsoft Hv", "msvm"),
        ("XenVMMXenVMM", "xenhvm"),
        ("My_ é/VM-1.", "My__VM-1."),
        ("", "unknown"),
    ] {
        let [ebx, ecx, edx] = words(signature);
        let chip = intel().leaf(HYPERVISOR, 0, [0, ebx, ecx, edx]);
        assert_eq!(chip.cpu().model.hypervisor, None);
        let guest = chip.bits(1, 0, ECX, &[31]).cpu();
        assert_eq!(guest.model.hypervisor.as_deref(), Some(expected));
    }
}

#[test]
fn vector_flags_need_the_kernel_to_save_their_registers() {
    let chip = intel().with_avx().bits(7, 0, EBX, &[5, 16, 19]);
    assert_eq!(listed(chip.under(0xe7).flags), "ADX AVX AVX2 AVX512F");
    assert_eq!(listed(chip.under(0x67).flags), "ADX AVX AVX2");
    assert_eq!(listed(chip.under(0x03).flags), "ADX");
    let no_osxsave = chip.set(1, 0, ECX, 1 << 12 | 1 << 26 | 1 << 28);
    assert_eq!(listed(no_osxsave.cpu().flags), "ADX");
}

#[test]
fn flags_that_nfd_takes_from_another_features_bit_stay() {
    let flags = |chip: Chip| listed(chip.cpu().flags);
    assert_eq!(flags(intel().bits(1, 0, ECX, &[0])), "OSXSAVE SSE3 XSAVE");
    assert_eq!(flags(intel().bits(1, 0, EDX, &[25])), "FXSROPT SSE");
    assert_eq!(
        flags(intel().with_avx().bits(7, 0, ECX, &[3])),
        "AMXFP8 AVX"
    );
}

#[test]
fn leaves_past_the_last_are_ignored() {
    let chip = intel()
        .last_leaf(6)
        .set(EXTENDED, 0, EAX, EXTENDED + 7)
        .leaf(7, 0, [!0; 4])
        .leaf(0x16, 0, [!0; 4])
        .leaf(EXTENDED + 8, 0, [!0; 4]);
    assert_eq!(chip.cpu(), intel().cpu());
}

#[test]
fn a_leaf_counts_only_with_the_feature_or_vendor_that_defines_it() {
    let paging = amd().bits(EXTENDED + 0xa, 0, EDX, &[0]);
    assert!(!paging.has("SVMNP"));
    assert!(paging.bits(EXTENDED + 1, 0, ECX, &[2]).has("SVMNP"));

    let wide = intel().bits(0x19, 0, EBX, &[0, 2]);
    assert!(!wide.has("KEYLOCKERW"));
    assert!(wide.bits(7, 0, ECX, &[23]).has("KEYLOCKERW"));

    let sev = |chip: Chip| chip.bits(EXTENDED + 0x1f, 0, EAX, &[1]).has("SEV");
    assert!(sev(amd()));
    assert!(!sev(Chip::new("HygonGenuine")));
}

#[test]
fn every_flag_that_a_row_needs_comes_from_an_earlier_row() {
    let mut earlier = BTreeSet::new();
    for &(.., needs, bits) in ROWS {
        if let Needs::Flag(flag) = needs {
            assert!(earlier.contains(flag), "{flag}");
        }
        earlier.extend(bits.iter().map(|&(_, name)| name));
    }
}

#[test]
fn levels_are_cumulative_and_stop_at_the_first_gap() {
    let levels = |cpu: Cpu| {
        listed(
            cpu.flags
                .into_iter()
                .filter_map(|f| f.strip_prefix("X86_64_")),
        )
    };
    let chip = intel()
        .leaf(1, 0, [0, 0, !0, !0])
        .leaf(7, 0, [0, !0, 0, 0])
        .bits(EXTENDED + 1, 0, ECX, &[0, 5]);
    assert_eq!(levels(chip.cpu()), "V1 V2 V3 V4");
    assert_eq!(levels(chip.under(0x07)), "V1 V2 V3");
    assert_eq!(levels(chip.under(0x03)), "V1 V2");
    assert_eq!(levels(chip.clone().set(1, 0, ECX, !(1 << 13)).cpu()), "V1");
    assert_eq!(levels(chip.set(1, 0, EDX, !(1 << 11)).cpu()), "");
}

#[test]
fn some_flags_follow_from_the_model() {
    for (chip, expected) in [
        (intel().version(0x0003_06a9), "AVX AVXSLOW"),
        (intel().version(0x0003_06c3), "AVX"),
        (
            amd().version(0x0080_0f12),
            "AVX AVXSLOW TSA_L1_NO TSA_SQ_NO",
        ),
        (amd().version(0x0083_0f10), "AVX TSA_L1_NO TSA_SQ_NO"),
        (amd().version(0x00a0_0f11), "AVX"),
        (amd().version(0x00b0_0f21), "AVX TSA_L1_NO TSA_SQ_NO"),
        (amd().version(0x00b5_0f00), "AVX"),
    ] {
        assert_eq!(listed(chip.with_avx().cpu().flags), expected);
    }
}

#[test]
fn htt_means_several_threads_to_a_core() {
    let old = |cores: u32| {
        let chip = intel().last_leaf(0xa).set(1, 0, EBX, 4 << 16);
        chip.set(4, 0, EAX, (cores - 1) << 26)
    };
    let zen = || amd().version(0x0080_0f12);
    for (chip, expected) in [
        (intel().set(0xb, 0, EBX, 2), true),
        (intel().set(0xb, 0, EBX, 1), false),
        (old(2), true),
        (old(4), false),
        (zen().set(EXTENDED + 0x1e, 0, EBX, 1 << 8), true),
        (zen(), false),
    ] {
        assert!(!chip.has("HTT"));
        assert_eq!(chip.bits(1, 0, EDX, &[28]).has("HTT"), expected);
    }
}

#[test]
fn a_tdx_guest_is_seen_also_where_hyper_v_hides_it() {
    let [ebx, edx, ecx] = words("IntelTDX    ");
    assert!(intel().leaf(0x21, 0, [0, ebx, ecx, edx]).has("TDX_GUEST"));
    assert!(
        intel()
            .set(HYPERVISOR + 0xc, 0, EBX, 0xbe3)
            .has("TDX_GUEST")
    );
    assert!(
        !intel()
            .set(HYPERVISOR + 0xc, 0, EBX, 0xbe2)
            .has("TDX_GUEST")
    );
}

#[test]
fn fixed_counters_come_from_their_count_or_from_the_mask() {
    for (registers, expected) in [
        ([4, 0, 0, 3], "CYCLES INSTRUCTIONS REFCYCLES"),
        ([5, 0, 0, 4], "CYCLES INSTRUCTIONS REFCYCLES TOPDOWN_SLOTS"),
        ([2, 0b0110, 0, 3], "INSTRUCTIONS TOPDOWN_SLOTS"),
        ([1, 0, 0, 3], ""),
        ([0, 0x80, 0, 3], ""),
    ] {
        let flags = listed(intel().leaf(0xa, 0, registers).cpu().flags);
        assert_eq!(flags.replace("PMU_FIXEDCOUNTER_", ""), expected);
    }
}

#[test]
fn avx10_has_a_version_and_widths() {
    let chip = intel().set(0x24, 0, EBX, 0x0006_0002);
    assert_eq!(
        chip.cpu().cpuid_set().attributes,
        Some(BTreeMap::new().into())
    );
    let cpu = chip.bits(7, 1, EDX, &[19]).cpu();
    assert_eq!(cpu.cpuid_set().attribute("AVX10_VERSION"), Some("2"));
    assert_eq!(listed(cpu.flags), "AVX10 AVX10_256 AVX10_512");
}

#[test]
fn enclave_memory_is_the_sum_of_the_sections_before_the_first_empty_one() {
    let chip = intel()
        .leaf(0x12, 2, [1, 0, 0x0400_0001, 0])
        .leaf(0x12, 3, [1, 0, 1, 2])
        .leaf(0x12, 5, [1, 0, 1, 7]);
    assert_eq!(chip.cpu().epc_bytes, 0);
    let cpu = chip.bits(7, 0, EBX, &[2]).cpu();
    assert_eq!(cpu.epc_bytes, (64 << 20) + (8 << 30));
}

#[test]
fn rdt_monitoring_and_allocation_each_need_their_own_bit() {
    let chip = intel()
        .bits(0xf, 0, EDX, &[1])
        .bits(0xf, 1, EDX, &[0, 1, 2])
        .bits(0x10, 0, EBX, &[1, 3]);
    let with = |bit| listed(chip.clone().bits(7, 0, EBX, &[bit]).cpu().rdt);
    assert_eq!(with(12), "RDTCMT RDTMBM RDTMON");
    assert_eq!(with(15), "RDTL3CA RDTMBA");
}

#[test]
fn a_hybrid_cpu_is_the_same_whichever_core_comes_first() {
    let large = intel().bits(7, 1, EAX, &[10]).set(0x16, 0, EAX, 3200).cpu();
    let small = intel().bits(7, 1, EAX, &[11]).set(0x16, 0, EAX, 2400).cpu();
    let both = large.clone().merge(small.clone());
    assert_eq!(both, small.merge(large));
    assert_eq!(both.base_mhz, 3200);
    assert_eq!(listed(both.flags), "MOVSB_ZL STOSB_SHORT");
}

#[test]
fn visiting_every_core_leaves_the_caller_where_it_was() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cores: Vec<_> = native::each_core().collect();
    assert_eq!(cores.len(), allowed.count() as usize);
    assert_eq!(&cores.into_iter().reduce(Cpu::merge).unwrap(), native());
    assert_eq!(rustix::thread::sched_getaffinity(None).unwrap(), allowed);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn this_machines_flags_agree_with_the_standard_library() {
    for (flag, detected) in [
        ("X86_64_V1", true),
        ("AESNI", is_x86_feature_detected!("aes")),
        ("AVX2", is_x86_feature_detected!("avx2")),
        ("AVX512F", is_x86_feature_detected!("avx512f")),
        ("SHA", is_x86_feature_detected!("sha")),
    ] {
        assert_eq!(native().flags.contains(flag), detected, "{flag}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_answers_decode_and_no_level_lacks_its_flags(
        answers in prop::collection::vec(any::<Registers>(), 1..40),
        xcr0: u64,
    ) {
        let cpuid = |leaf, subleaf| answers[(leaf + subleaf) as usize % answers.len()];
        let flags = Cpu::decode(&cpuid, xcr0).flags;
        for (level, needs) in LEVELS {
            prop_assert!(!flags.contains(level) || needs.iter().all(|flag| flags.contains(flag)));
        }
    }

    #[test]
    fn the_apic_id_changes_nothing(id: u8, features: [u32; 2]) {
        let core = |id: u32| {
            intel()
                .leaf(1, 0, [0x0008_06f8, id << 24 | 2 << 16, features[0], features[1]])
                .leaf(0xb, 0, [1, 2, 0x100, id])
                .cpu()
        };
        prop_assert_eq!(core(id.into()), core(0));
    }
}
