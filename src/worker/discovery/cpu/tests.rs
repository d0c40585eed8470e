use std::{fs, io::ErrorKind, os::unix::fs::symlink, path::PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{arm64::Hwcaps, *};
use crate::{
    features::{Features, SetState},
    worker::config::CpuConfig,
};

/// FP, ASIMD, CPUID and PACG; SVE2 and SVEEBF16; and in each word a bit that has no name.
impl Processor<'_> {
    fn read(self, root: &Path) -> Vec<(&'static str, io::Result<FeatureSet>)> {
        let names = SOURCE.sets.iter().map(|set| set.name);
        names.map(|name| (name, self.set(name, root))).collect()
    }
}

const ARM: Processor = Processor::Arm64(Hwcaps(0x1_8000_0803, 0x6_0000_0002));

/// A folder that stands in for a machine. In paths, `C/` and `B/` are the two CPU directories.
struct FakeCpuHost {
    root: TempDir,
    cpu: x86::Cpu,
}

impl FakeCpuHost {
    fn without_sysfs() -> Self {
        Self {
            root: TempDir::new().unwrap(),
            cpu: x86::Cpu::decode(&|_, _| [0; 4], 0),
        }
    }

    fn new(files: &[(&str, &str)]) -> Self {
        let host = Self::without_sysfs();
        fs::create_dir_all(host.path("C/")).unwrap();
        fs::create_dir_all(host.path("B/")).unwrap();
        for (file, text) in files {
            host.write(file, text);
        }
        host
    }

    /// A machine with every file that is read on x86-64.
    fn server() -> Self {
        let mut host = Self::new(SERVER);
        host.cpu.flags = ["AVX", "SSE2", "TDX_GUEST"].into();
        host.cpu.rdt = ["RDTL3CA"].into();
        host.cpu.avx10_version = 1;
        host.cpu.epc_bytes = 4096;
        host.cpu.base_mhz = 2300;
        host
    }

    fn path(&self, file: &str) -> PathBuf {
        self.root.path().join(match file.split_once('/') {
            Some(("C", rest)) => Path::new(sysfs::SYSTEM_CPU).join(rest),
            Some(("B", rest)) => Path::new(sysfs::BUS_CPU).join(rest),
            _ => file.into(),
        })
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn read(&self) -> Vec<(&'static str, io::Result<FeatureSet>)> {
        Processor::X86(&self.cpu).read(self.root.path())
    }

    fn features(&self) -> Features {
        found(self.read())
    }

    fn set(&self, name: &str) -> String {
        shown(&self.features(), name)
    }

    /// The one error that reading gives.
    fn error(&self) -> io::Error {
        let mut errors: Vec<_> = self
            .read()
            .into_iter()
            .filter_map(|set| set.1.err())
            .collect();
        // Two sets read the lists of threads.
        errors.dedup_by_key(|error| error.to_string());
        assert_eq!(errors.len(), 1, "{errors:?}");
        errors.remove(0)
    }
}

const SERVER: &[(&str, &str)] = &[
    ("B/cpu0/cpufreq/base_frequency", "2700000"),
    ("B/cpu0/topology/physical_package_id", "0"),
    ("B/cpu0/topology/thread_siblings_list", "0,2"),
    ("C/cpufreq/policy0/affected_cpus", "0"),
    ("C/cpufreq/policy0/scaling_governor", "powersave"),
    ("C/cpuidle/current_driver", "intel_idle"),
    ("C/intel_pstate/no_turbo", "1"),
    ("C/intel_pstate/status", "active"),
    ("sys/fs/cgroup/misc.capacity", "sev 410\nsev_es 99\ntdx 63"),
    ("sys/fs/resctrl/info/L3/num_closids", "16"),
    ("sys/module/intel_idle/parameters/max_cstate", "9"),
    ("sys/module/kvm_amd/parameters/sev", "1"),
    ("sys/module/kvm_amd/parameters/sev_es", "Y"),
    ("sys/module/kvm_amd/parameters/sev_snp", "N"),
    ("sys/module/kvm_intel/parameters/tdx", "Y"),
];

fn found(sets: Vec<(&str, io::Result<FeatureSet>)>) -> Features {
    sets.into_iter()
        .map(|(name, set)| (name.to_owned(), set.unwrap().into()))
        .collect()
}

fn pairs(attributes: &Attributes) -> String {
    let pairs: Vec<_> = attributes.iter().map(|(k, v)| format!("{k}={v}")).collect();
    pairs.join(" ")
}

fn shown(features: &Features, set: &str) -> String {
    pairs(
        &features
            .get(set)
            .unwrap()
            .attributes
            .as_ref()
            .unwrap()
            .unpack(),
    )
}

#[test]
fn a_server_gets_nfds_labels_with_false_values_and_without_amounts() {
    assert_eq!(
        pairs(&labels(
            &FakeCpuHost::server().features(),
            &CpuConfig::default()
        )),
        "cpuid.AVX=true cpuid.AVX10_VERSION=1 cstate.enabled=true hardware_multithreading=true \
         model.family=0 model.hypervisor=none model.id=0 model.vendor_id=VendorUnknown \
         power.sst_bf.enabled=true pstate.scaling_governor=powersave pstate.status=active \
         pstate.turbo=false security.sev.enabled=true security.sev.es.enabled=true \
         security.sgx.enabled=true security.tdx.enabled=true security.tdx.protected=true"
    );
}

#[test]
fn rules_see_the_amounts() {
    let host = FakeCpuHost::server();
    assert_eq!(host.set("cpu.rdt"), "RDTL3CA=true RDTL3CA_NUM_CLOSID=15");
    assert_eq!(
        host.set("cpu.security"),
        "sev.asids=410 sev.enabled=true sev.encrypted_state_ids=99 sev.es.enabled=true \
         sgx.enabled=true sgx.epc=4096 tdx.enabled=true tdx.protected=true tdx.total_keys=63"
    );
}

#[test]
fn capacity_is_found_under_cgroup_v1_and_only_for_what_is_enabled() {
    let host = FakeCpuHost::new(&[
        ("sys/fs/cgroup/misc/misc.capacity", "sev 15\nsev_es 494"),
        ("sys/module/kvm_amd/parameters/sev", "Y"),
    ]);
    assert_eq!(host.set("cpu.security"), "sev.asids=15 sev.enabled=true");
}

#[test]
fn the_lists_choose_which_flags_are_labels() {
    let features = FakeCpuHost::server().features();
    let flags = |cpuid: Value| {
        let config = serde_json::from_value(json!({ "cpuid": cpuid })).unwrap();
        let mut labels = labels(&features, &config);
        assert!(labels.remove("cpuid.AVX10_VERSION").is_some());
        let flags = labels.keys().filter_map(|name| name.strip_prefix("cpuid."));
        flags.collect::<Vec<_>>().join(" ")
    };
    assert_eq!(flags(Value::Null), "AVX");
    assert_eq!(flags(json!({"attributeWhitelist": []})), "AVX");
    assert_eq!(flags(json!({"attributeWhitelist": ["SSE2"]})), "SSE2");
    assert_eq!(
        flags(json!({"attributeBlacklist": ["AVX"]})),
        "SSE2 TDX_GUEST"
    );
    assert_eq!(
        flags(json!({"attributeBlacklist": null})),
        "AVX SSE2 TDX_GUEST"
    );
}

#[test]
fn an_unknown_set_costs_only_its_own_labels() {
    let mut features = FakeCpuHost::server().features();
    let mut expected = labels(&features, &CpuConfig::default());
    expected.remove("cstate.enabled").unwrap();
    features.insert("cpu.cstate", SetState::Unknown("unreadable".into()));
    assert_eq!(labels(&features, &CpuConfig::default()), expected);
}

#[test]
fn with_one_cpu_offline_topology_comes_from_the_others() {
    let host = FakeCpuHost::new(&[
        ("B/cpu0/topology/physical_package_id", "0"),
        ("B/cpu0/topology/thread_siblings_list", "0"),
        ("B/cpu1/online", "0"),
        ("B/cpu2/topology/physical_package_id", "1"),
        ("B/cpu2/topology/thread_siblings_list", "2"),
    ]);
    let topology = || host.set("cpu.topology");
    assert_eq!(topology(), "hardware_multithreading=false socket_count=2");
    host.write("B/cpu2/topology/thread_siblings_list", "2-3");
    assert_eq!(topology(), "hardware_multithreading=true socket_count=2");
}

#[test]
fn cstates_are_reported_only_under_intel_idle() {
    let host = FakeCpuHost::server();
    host.write("sys/module/intel_idle/parameters/max_cstate", "0");
    assert_eq!(host.set("cpu.cstate"), "enabled=false");
    host.write("C/cpuidle/current_driver", "acpi_idle");
    assert_eq!(host.set("cpu.cstate"), "");
}

#[test]
fn the_governor_is_reported_only_if_the_driver_is_active_and_used_policies_agree() {
    let host = FakeCpuHost::server();
    host.write("C/intel_pstate/no_turbo", "0");
    host.write("C/cpufreq/boost", "1");
    host.write("C/cpufreq/policy1/affected_cpus", "");
    host.write("C/cpufreq/policy1/scaling_governor", "performance");
    let pstate = || host.set("cpu.pstate");
    assert_eq!(
        pstate(),
        "scaling_governor=powersave status=active turbo=true"
    );
    host.write("C/cpufreq/policy1/affected_cpus", "1");
    assert_eq!(pstate(), "status=active turbo=true");
    host.write("C/cpufreq/policy1/scaling_governor", "powersave");
    host.write("C/intel_pstate/status", "passive");
    assert_eq!(pstate(), "status=passive turbo=true");
    host.write("C/intel_pstate/status", "off");
    assert_eq!(pstate(), "");
}

#[test]
fn speed_select_needs_a_base_frequency_above_a_known_nominal_one() {
    let mut host = FakeCpuHost::server();
    for (nominal, expected) in [(2699, "bf.enabled=true"), (2700, ""), (0, "")] {
        host.cpu.base_mhz = nominal;
        assert_eq!(host.set("cpu.sst"), expected);
    }
}

#[test]
fn a_file_that_is_not_there_is_no_error() {
    for (file, _) in SERVER {
        let host = FakeCpuHost::server();
        fs::remove_file(host.path(file)).unwrap();
        assert!(host.read().iter().all(|(_, set)| set.is_ok()), "{file}");
    }
}

#[test]
fn a_file_that_cannot_be_read_fails_only_its_sets_and_is_named() {
    for (file, _) in SERVER {
        let host = FakeCpuHost::server();
        let path = host.path(file);
        fs::remove_file(&path).unwrap();
        symlink(&path, &path).unwrap();
        let error = host.error();
        assert_ne!(error.kind(), ErrorKind::NotFound);
        assert!(
            error.to_string().contains(path.to_str().unwrap()),
            "{error}"
        );
    }
}

#[test]
fn a_file_in_place_of_a_directory_is_an_error() {
    for directory in [
        "C/cpufreq",
        "C/cpuidle",
        "C/intel_pstate",
        "B/cpu0/topology",
    ] {
        let host = FakeCpuHost::server();
        fs::remove_dir_all(host.path(directory)).unwrap();
        host.write(directory, "");
        assert_eq!(host.error().kind(), ErrorKind::NotADirectory);
    }
}

#[test]
fn nonsense_in_a_file_is_an_error_that_is_safe_to_show() {
    let host = FakeCpuHost::server();
    host.write("B/cpu0/cpufreq/base_frequency", "\u{1b}[2J");
    let error = host.error().to_string();
    assert!(error.ends_with(r#"base_frequency: "\u{1b}[2J" is not a number"#));
    host.write(
        "B/cpu0/cpufreq/base_frequency",
        &"1".repeat(sysfs::MAX_FILE_BYTES),
    );
    assert!(host.error().to_string().ends_with("over 65536 bytes"));
}

#[test]
fn without_sysfs_the_sets_that_need_it_are_not_found() {
    let mut failed = Vec::new();
    for (name, set) in FakeCpuHost::without_sysfs().read() {
        if let Err(error) = set {
            assert_eq!(error.kind(), ErrorKind::NotFound);
            failed.push(name);
        }
    }
    assert_eq!(
        failed.join(" "),
        "cpu.cstate cpu.info cpu.pstate cpu.security cpu.sst cpu.topology"
    );
}

#[test]
fn arm64_has_its_own_flags_the_first_online_cpus_model_and_none_of_intels_features() {
    let host = FakeCpuHost::server();
    host.write("C/cpu0/online", "0");
    host.write("C/cpu2/regs/identification/midr_el1", "0x00000000413fd0c1");
    host.write("C/cpu10/regs/identification/midr_el1", "0x00000000410fd034");
    let features = found(ARM.read(host.root.path()));
    assert_eq!(
        pairs(&labels(&features, &CpuConfig::default())),
        "cpuid.ASIMD=true cpuid.CPUID=true cpuid.FP=true cpuid.PACG=true cpuid.SVE2=true \
         cpuid.SVEEBF16=true hardware_multithreading=true model.family=63 model.hypervisor=none \
         model.id=53441 model.vendor_id=ARM"
    );
    assert_eq!(features.get("cpu.cpuid").unwrap().attributes, None);
    for set in ["coprocessor", "cstate", "pstate", "rdt", "security", "sst"] {
        assert_eq!(shown(&features, &format!("cpu.{set}")), "");
    }
}

#[test]
fn what_arm64_does_not_report_is_never_guessed() {
    let host = FakeCpuHost::new(&[]);
    let root = host.root.path();
    assert_eq!(ARM.model(root).unwrap_err().kind(), ErrorKind::NotFound);
    host.write("C/cpu0/regs/identification/midr_el1", "0xZ");
    assert_eq!(ARM.model(root).unwrap_err().kind(), ErrorKind::InvalidData);

    let unread = Processor::Arm64(Hwcaps(0, 0));
    assert!(unread.model(root).is_err() && unread.cpuid().is_err());

    let hidden = Processor::Arm64(Hwcaps(0b11, 0)).model(root).unwrap();
    assert_eq!(
        pairs(&hidden.into_attributes()),
        "family=0 hypervisor=none id=0 vendor_id=VendorUnknown"
    );
}
