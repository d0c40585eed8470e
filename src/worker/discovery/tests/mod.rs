//! Discovery on made-up machines, through [`scan`] and [`follow()`].

mod failures;
mod features_d;
mod following;
mod settings;
mod sources;

use std::{
    env, fs,
    os::unix::{fs::symlink, net::UnixDatagram},
    sync::Arc,
    time::Duration,
};

use tempfile::TempDir;
use tokio::{sync::watch, time::timeout};

use super::{follow::follow_with, *};
use crate::{
    features::{Attributes, SetState, names::FEATURE_NAMESPACE},
    files::config::{LiveConfig, Loaded},
    worker::config::{Bus, Pci},
};

const GPU: &str = "sys/bus/pci/devices/0000:01:00.0";
const GPU_LABEL: &str = "pci-0302_10de.present";

/// A folder that stands in for a machine, with its `features.d` and its worker's state.
struct FakeMachine(TempDir);

impl FakeMachine {
    fn bare() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// One with something for most sources to find.
    fn server() -> Self {
        let machine = Self::bare();
        machine.write_all(&[
            ("etc/os-release", "ID=debian\nVERSION_ID=\"13\"\n"),
            ("proc/sys/kernel/osrelease", "6.1.0\n"),
            ("proc/modules", "ib_uverbs 1 0\nrdma_ucm 1 0\n"),
            ("proc/swaps", "Filename Type\n/swap file\n"),
            ("boot/config-6.1.0", "CONFIG_NO_HZ=y\n"),
            ("lib/modules/6.1.0/modules.builtin", "kernel/fs/ext4.ko\n"),
            ("sys/block/sda/queue/rotational", "0\n"),
            ("sys/class/net/eth0/device/sriov_totalvfs", "8\n"),
            ("sys/bus/node/devices/node0/cpulist", "0\n"),
            ("sys/bus/node/devices/node1/cpulist", "1\n"),
            ("sys/bus/nd/devices/dax0.0/devtype", "nd_dax\n"),
            ("sys/bus/usb/devices/1-1/bDeviceClass", "ff\n"),
            ("sys/bus/usb/devices/1-1/idVendor", "1a6e\n"),
            ("sys/bus/usb/devices/1-1/idProduct", "089a\n"),
            ("sys/devices/system/cpu/intel_pstate/status", "passive\n"),
            ("sys/devices/virtual/dmi/id/sys_vendor", "Acme\n"),
            ("sys/devices/virtual/misc/kvm/dev", "10:232\n"),
            ("sys/fs/selinux/enforce", "1"),
            (
                "sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages",
                "4\n",
            ),
            ("features.d/site", "rack=r1\n"),
        ]);
        machine.plug(GPU, "0x030200", "0x10de");
        machine
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn write_all(&self, files: &[(&str, &str)]) {
        for (path, content) in files {
            self.write(path, content);
        }
    }

    fn plug(&self, device: &str, class: &str, vendor: &str) {
        for (name, value) in <Pci as Bus>::FIELDS
            .iter()
            .zip([class, vendor, "0x1", "0x2", "0x3"])
        {
            self.write(&format!("{device}/{name}"), format!("{value}\n"));
        }
    }

    fn remove(&self, path: &str) {
        let path = self.path(path);
        fs::remove_file(&path)
            .or_else(|_| fs::remove_dir_all(&path))
            .unwrap();
    }

    /// Makes `path` a link, whatever it was.
    fn link(&self, path: &str, target: &str) {
        let (draft, path) = (self.path("draft"), self.path(path));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if path.is_dir() && !path.is_symlink() {
            fs::remove_dir_all(&path).unwrap();
        }
        symlink(target, &draft).unwrap();
        fs::rename(draft, path).unwrap();
    }

    /// Permissions do not stop root, but a link to itself does.
    fn make_unreadable(&self, path: &str) {
        self.link(path, path.rsplit('/').next().unwrap());
    }

    fn host(&self) -> Host {
        Host {
            root: self.0.path().into(),
            features_dir: self.path("features.d"),
            extra_custom_dir: None,
            node_name: "n0".into(),
        }
    }

    fn scan(&self, yaml: &str) -> Report {
        scan(&self.host(), &config(yaml))
    }

    fn start(&self, yaml: &str) -> TestWorker {
        self.start_with(SOURCES, yaml)
    }

    fn start_with(&self, sources: &'static [FeatureSource], yaml: &str) -> TestWorker {
        let (configs, live) = watch::channel(live(yaml));
        let (kernel, socket) = UnixDatagram::pair().unwrap();
        kernel.set_nonblocking(true).unwrap();
        let state = self.path("state");
        TestWorker {
            reports: follow_with(
                sources,
                Ok(socket.into()),
                self.host(),
                state,
                live,
                no_devices(),
            ),
            configs,
            kernel,
        }
    }

    /// The first report of a worker that then stops.
    async fn run_once(&self, yaml: &str) -> Arc<Report> {
        self.start(yaml).until(|_| true).await
    }
}

struct TestWorker {
    reports: watch::Receiver<Option<Arc<Report>>>,
    configs: watch::Sender<LiveConfig<WorkerConfig>>,
    kernel: UnixDatagram,
}

impl TestWorker {
    async fn until(&mut self, done: impl Fn(&Report) -> bool) -> Arc<Report> {
        self.always_until(|_| true, done).await
    }

    /// Waits for a report that is `done`, and checks that every one on the way is `right`.
    async fn always_until(
        &mut self,
        right: impl Fn(&Report) -> bool,
        done: impl Fn(&Report) -> bool,
    ) -> Arc<Report> {
        let wait = self.reports.wait_for(|report| {
            report.as_ref().is_some_and(|report| {
                assert!(right(report), "{:?} {:?}", report.labels, report.warnings);
                done(report)
            })
        });
        let last = timeout(Duration::from_secs(30), wait).await;
        let last = last.map(|report| report.unwrap().clone().unwrap());
        last.unwrap_or_else(|_| panic!("still {:?}", *self.reports.borrow()))
    }

    fn configure(&self, yaml: &str) {
        self.configs.send_replace(live(yaml));
    }

    /// Like the kernel, it drops an event for which there is no room.
    fn uevent(&self, subsystem: &str, path: &str) {
        let event = format!("add@{path}\0ACTION=add\0DEVPATH={path}\0SUBSYSTEM={subsystem}\0");
        let _ = self.kernel.send(event.as_bytes());
    }
}

fn config(yaml: &str) -> WorkerConfig {
    let loaded = crate::files::config::parse("worker.yaml", yaml.as_bytes()).unwrap();
    let Loaded { value, warnings } = loaded.unwrap_or_default();
    assert!(!warnings.concat().contains("unknown key"), "{warnings:?}");
    value
}

fn live(yaml: &str) -> LiveConfig<WorkerConfig> {
    LiveConfig {
        value: Arc::new(config(yaml)),
        warnings: Vec::new(),
        error: None,
        last_good: None,
    }
}

/// The label `name`, bare or built in.
fn label<'a>(report: &'a Report, name: &str) -> Option<&'a str> {
    let built_in = || report.labels.get(&format!("{FEATURE_NAMESPACE}/{name}"));
    report
        .labels
        .get(name)
        .or_else(built_in)
        .map(String::as_str)
}

fn has(report: &Report, name: &str) -> bool {
    label(report, name).is_some()
}

/// `name=value` for each label that starts with `prefix`, apart from the built-in namespace.
fn labels(report: &Report, prefix: &str) -> Vec<String> {
    let namespace = format!("{FEATURE_NAMESPACE}/");
    let pairs = report.labels.iter();
    pairs
        .map(|(key, value)| format!("{}={value}", key.strip_prefix(&namespace).unwrap_or(key)))
        .filter(|label| label.starts_with(prefix))
        .collect()
}

fn line(attributes: &Attributes) -> String {
    let pairs: Vec<_> = attributes.iter().map(|(k, v)| format!("{k}={v}")).collect();
    pairs.join(" ")
}

/// A set on one line, with ` | ` between instances.
fn set(report: &Report, name: &str) -> String {
    let set = match report.features.state_of(name) {
        SetState::Found(set) => set,
        SetState::Absent => return "absent".into(),
        SetState::Unknown(_) => return "unknown".into(),
    };
    let flags = set.flag_names().map(String::from);
    let maps = set.attributes.iter().chain(set.instances.iter().flatten());
    flags
        .chain(maps.map(|map| line(&map.unpack())))
        .collect::<Vec<_>>()
        .join(" | ")
}

fn warns(report: &Report, text: &str) -> bool {
    report.warnings.iter().any(|line| line.contains(text))
}

fn cases() -> PathBuf {
    let cases = env::var_os("NODEMARK_CASES").expect("NODEMARK_CASES is not set");
    Path::new(env!("CARGO_MANIFEST_DIR")).join(cases)
}

fn no_devices() -> watch::Receiver<Option<Vec<DeviceFindings>>> {
    watch::channel(Some(Vec::new())).1
}
