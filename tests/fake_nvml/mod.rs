//! NVIDIA GPUs for a machine that has none: a fake `libnvidia-ml.so.1`, and the kernel's files to
//! match. A test binary includes it with `#[path = "../fake_nvml/mod.rs"] mod fake_nvml;`.
//!
//! ```ignore
//! let mut nvml = FakeNvml::install(&host.root, Machine::a100s(8));
//! worker.arg("--nvml-library").arg(nvml.library());
//! nvml.change(|machine| machine.gpus[0].mig = Mig::Enabled(vec![Profile::G1_5GB; 7]));
//! nvml.xid(3, 79);
//! ```
#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod files;
mod machine;
mod table;

use std::{
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::Write,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::LazyLock,
};

pub use machine::{Failure, Gpu, Health, Machine, Mig, Profile};

const NO_INSTANCE: [u32; 2] = [u32::MAX; 2];

/// `cargo test --test NAME` builds no example, so the library is compiled here, once for each
/// version of its source.
static BUILT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(include_str!("library.rs"));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let built = folder.join(format!("fake-nvml-{digest:x}.so"));
    if !built.exists() {
        let temporary = folder.join(format!("fake-nvml-{}.so", process::id()));
        let status = Command::new("rustc")
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args([
                "--edition=2024",
                "--crate-type=cdylib",
                "-O",
                "-Cstrip=symbols",
            ])
            .args(["tests/fake_nvml/library.rs", "-o"])
            .arg(&temporary)
            .status();
        assert!(status.expect("rustc is on PATH").success());
        fs::rename(temporary, &built).unwrap();
    }
    fs::read(built).unwrap()
});

/// An installed fake library, through which a test changes the GPUs while nodemark runs.
pub struct FakeNvml {
    root: PathBuf,
    machine: Machine,
    events: String,
}

impl FakeNvml {
    /// Installs the library in `usr/lib64`, so that `root` can serve as a driver root too.
    pub fn install(root: &Path, machine: Machine) -> Self {
        let mut fake = Self {
            root: root.to_owned(),
            machine: Machine::new([]),
            events: String::new(),
        };
        let name = format!("libnvidia-ml.so.{}", machine.driver_version);
        files::replace(&fake.library().with_file_name(&name), &*BUILT);
        symlink(name, fake.library()).unwrap();
        fake.reboot();
        fake.change(|it| *it = machine);
        fake
    }

    pub fn library(&self) -> PathBuf {
        self.root.join("usr/lib64/libnvidia-ml.so.1")
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn uuid(&self, gpu: usize) -> String {
        self.machine.gpus[gpu].uuid.clone()
    }

    /// The next call into the library sees the change. As with NVML, an added GPU shows only to a
    /// process that opens the library afterwards.
    pub fn change(&mut self, change: impl FnOnce(&mut Machine)) {
        let before = self.machine.gpus.clone();
        change(&mut self.machine);
        self.publish();
        files::lay_out(&self.root, &before, &self.machine);
    }

    /// Raises an Xid. Only processes that have already subscribed receive it.
    pub fn xid(&mut self, gpu: usize, xid: u64) {
        self.event(gpu, table::XID, xid, NO_INSTANCE);
    }

    /// Raises an Xid that the driver attributes to one MIG device.
    pub fn mig_xid(&mut self, gpu: usize, mig_device: u32, xid: u64) {
        self.event(gpu, table::XID, xid, [mig_device + 1, 0]);
    }

    pub fn double_bit_ecc_error(&mut self, gpu: usize) {
        self.event(gpu, table::DOUBLE_BIT_ECC, 0, NO_INSTANCE);
    }

    /// The GPU falls off the bus: Xid 79, and every call about it fails. sysfs still lists it.
    pub fn lose(&mut self, gpu: usize) {
        self.machine.gpus[gpu].failures.insert("*", Failure::LOST);
        self.xid(gpu, 79);
    }

    /// Appends a record to the kernel log.
    pub fn log(&self, message: &str) {
        let path = self.root.join("dev/kmsg");
        let sequence = fs::read_to_string(&path).unwrap().lines().count();
        let mut log = fs::File::options().append(true).open(path).unwrap();
        log.write_all(format!("4,{sequence},1,-;{message}\n").as_bytes())
            .unwrap();
    }

    /// Writes an Xid to the kernel log only. `details` follow its number.
    pub fn log_xid(&self, gpu: usize, xid: u64, details: &str) {
        let slot = self.machine.gpus[gpu].bus_id.trim_end_matches(".0");
        self.log(&format!("NVRM: Xid (PCI:{slot}): {xid}, {details}"));
    }

    /// Gives the machine a new boot ID, and an empty kernel log.
    pub fn reboot(&self) {
        files::replace(&self.root.join("dev/kmsg"), "");
        let id = format!("{:032x}\n", fastrand::u128(..));
        files::replace(&self.root.join("proc/sys/kernel/random/boot_id"), id);
    }

    /// Imitates an older library, which lacks these functions.
    pub fn remove_symbols(&self, symbols: &[&str]) {
        let mut library = BUILT.clone();
        for symbol in symbols {
            let name = [symbol.as_bytes(), &[0]].concat();
            let at = library.windows(name.len()).position(|it| it == name);
            library[at.unwrap()] = b'_';
        }
        files::replace(&self.library().canonicalize().unwrap(), library);
    }

    /// The PID of every process that has ever initialised the library, oldest first.
    pub fn openers(&self) -> Vec<i32> {
        let pids = fs::read_to_string(self.library().with_file_name("fake-nvml.pids"));
        let pids = pids.unwrap_or_default();
        pids.lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The PIDs of the processes that have the library loaded now.
    pub fn holders(&self) -> Vec<i32> {
        let holds = |pid: &i32| {
            let maps = fs::read_to_string(format!("/proc/{pid}/maps"));
            maps.is_ok_and(|maps| maps.contains(self.root.to_str().unwrap()))
        };
        self.openers().into_iter().filter(holds).collect()
    }

    fn event(&mut self, gpu: usize, kind: u64, data: u64, instance: [u32; 2]) {
        self.events += &table::event(&self.machine.gpus[gpu], kind, data, instance);
        self.publish();
    }

    fn publish(&self) {
        let table = table::render(&self.machine) + &self.events;
        files::replace(&self.library().with_file_name("fake-nvml.table"), table);
    }
}
