use std::{fs, os::unix::fs::symlink};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::timeout;

use super::*;
use crate::{api::fpga::function_resource, devices::resource::Grant};

const INTERFACE: &str = "69528db6eb31577a8c3668f9faa081f6";
const NLB0: &str = "d8424dc4a4a3c413f89e433683f9040b";
const NLB3: &str = "f7df405cbd7acf7222f144b0b93acd18";
const CRASHED: &str = "ffffffffffffffffffffffffffffffff";
const REGION: &str = "fpga.intel.com/region-69528db6eb31577a8c3668f9faa081f6";

struct FakeFpgaDriver {
    class: &'static str,
    board: &'static str,
    prefix: &'static str,
    interface: &'static str,
}

const OPAE: FakeFpgaDriver = FakeFpgaDriver {
    class: "fpga",
    board: "intel-fpga-dev.",
    prefix: "intel-fpga",
    interface: "pr/interface_id",
};
const DFL: FakeFpgaDriver = FakeFpgaDriver {
    class: "fpga_region",
    board: "region",
    prefix: "dfl",
    interface: "dfl-fme-region.0/fpga_region/region9/compat_id",
};

/// A host whose PCI function number N has port N.
struct FakeFpgaHost(TempDir, FakeFpgaDriver);

impl FakeFpgaHost {
    fn new(driver: FakeFpgaDriver) -> Self {
        Self(TempDir::new().unwrap(), driver)
    }

    fn place(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn board(&self, n: u32) -> String {
        format!("devices/pci/{n}/{}/{}{n}", self.1.class, self.1.board)
    }

    fn write(&self, n: u32, file: &str, text: &str) {
        let path = format!("sys/{}/{}-{file}", self.board(n), self.1.prefix);
        fs::write(self.place(&path), format!("{text}\n")).unwrap();
    }

    fn add_port(&self, n: u32, afu: &str) {
        self.write(n, &format!("port.{n}/afu_id"), afu);
        let entry = format!("sys/class/{}/{}{n}", self.1.class, self.1.board);
        symlink(format!("../../{}", self.board(n)), self.place(&entry)).unwrap();
        let device = self.place(&format!("sys/{}/device", self.board(n)));
        symlink(format!("../../../{n}"), &device).unwrap();
        fs::write(device.join("numa_node"), "1\n").unwrap();
    }

    fn add_card(&self, n: u32, interface: &str, afu: &str) {
        self.add_port(n, afu);
        self.write(n, &format!("fme.{n}/{}", self.1.interface), interface);
    }

    fn add_virtual(&self, n: u32, physical: u32, afu: &str) {
        self.add_port(n, afu);
        let link = self.place(&format!("sys/devices/pci/{n}/physfn"));
        symlink(format!("../{physical}"), link).unwrap();
    }

    fn look(&self, mode: Mode) -> FpgaScan {
        FpgaScan::new(self.0.path(), mode, BTreeMap::new())
    }
}

/// As `RESOURCE ID HEALTHY`.
fn listed(scan: &FpgaScan) -> Vec<String> {
    let line = |it: &FpgaDevice| format!("{} {} {}", it.resource, it.device.id, it.device.healthy);
    scan.fpga_devices.iter().map(line).collect()
}

fn allocate(scan: &FpgaScan, resource: &str, ids: &[String]) -> Result<Grant, String> {
    resources::group(&scan.fpga_devices)[resource].allocate(ids)
}

fn nodes(grant: &Grant) -> Vec<&str> {
    let is_in_place = |it: &&_| grant.nodes.iter().any(|node| node.host_path == *it);
    let paths = grant.nodes.iter().map(|it| it.container_path.as_str());
    paths.filter(is_in_place).collect()
}

#[test]
fn both_drivers_give_ports_in_af_and_whole_regions_otherwise() {
    for driver in [OPAE, DFL] {
        let prefix = driver.prefix;
        let port = |n: u32| format!("{prefix}-port.{n}");
        let fme = |n: u32| format!("{prefix}-fme.{n}");
        let dev = |name: String| format!("/dev/{name}");
        let machine = FakeFpgaHost::new(driver);
        machine.add_card(0, INTERFACE, NLB0);
        machine.add_virtual(1, 0, NLB3);
        machine.add_card(2, INTERFACE, NLB0);
        // DFL lists the regions that an FME manages too.
        machine.place("sys/class/fpga_region/region9/compat_id");

        let scan = machine.look(Mode::Af);
        let [nlb0, nlb3] = [NLB0, NLB3].map(|afu| function_resource(INTERFACE, afu).unwrap());
        let expected = [(&nlb0, 0), (&nlb3, 1), (&nlb0, 2)];
        let expected = expected.map(|(name, n)| format!("{name} {} true", port(n)));
        assert_eq!(listed(&scan), expected);
        assert_eq!(scan.fpga_devices[0].device.numa_node, Some(1));
        let grant = allocate(&scan, &nlb0, &[port(2)]).unwrap();
        assert_eq!(nodes(&grant), [dev(port(2))]);

        let scan = machine.look(Mode::Regiondevel);
        let regions = [0, 2].map(|n| format!("{REGION} {} true", fme(n)));
        assert_eq!(listed(&scan), regions);
        let grant = allocate(&scan, REGION, &[fme(0)]).unwrap();
        assert_eq!(nodes(&grant), [port(0), port(1), fme(0)].map(dev));
        assert!(grant.cdi_devices.is_empty() && grant.annotations.is_empty());
        assert!(!machine.0.path().join("var").exists());

        let scan = machine.look(Mode::Region);
        assert_eq!(listed(&scan), regions);
        let grant = allocate(&scan, REGION, &[fme(0), fme(2)]).unwrap();
        assert_eq!(nodes(&grant), [port(0), port(1), port(2)].map(dev));
        assert_eq!(
            grant.annotations["com.intel.fpga.mode"],
            "fpga.intel.com/region"
        );
        let names = [0, 2].map(|n| format!("intel.cdi.k8s.io/fpga={}", fme(n)));
        assert_eq!(grant.cdi_devices, names);
        let spec = machine.place(&format!(
            "var/run/cdi/intel.cdi.k8s.io-fpga-{}.yaml",
            fme(2)
        ));
        let spec: Value = serde_json::from_slice(&fs::read(spec).unwrap()).unwrap();
        let path = "/opt/intel/fpga-sw/intel-fpga-crihook";
        let edits = json!({"hooks": [{"hookName": "createRuntime", "path": path}]});
        assert_eq!(
            spec["devices"],
            json!([{"name": fme(2), "containerEdits": edits}])
        );
        assert_eq!(scan.problems, BTreeSet::new());
    }
}

#[test]
fn a_crashed_board_is_unhealthy_and_a_host_without_a_driver_has_none() {
    let machine = FakeFpgaHost::new(DFL);
    let scan = machine.look(Mode::Af);
    assert!(scan.fpga_devices.is_empty() && scan.problems.is_empty());
    machine.add_card(0, INTERFACE, CRASHED);
    machine.add_card(1, CRASHED, NLB0);
    let health = |mode| -> Vec<_> {
        let fpga_devices = machine.look(mode).fpga_devices;
        fpga_devices.iter().map(|it| it.device.healthy).collect()
    };
    assert_eq!(health(Mode::Af), [false, true]);
    assert_eq!(health(Mode::Regiondevel), [true, false]);
}

#[test]
fn a_board_that_cannot_be_read_stays_as_it_was_and_harms_no_other() {
    let machine = FakeFpgaHost::new(DFL);
    machine.add_card(0, INTERFACE, NLB0);
    let before = machine.look(Mode::Af);
    machine.write(0, "port.0/afu_id", "busy");
    machine.add_card(1, INTERFACE, NLB0);
    // A virtual function alone, as in a guest.
    machine.add_port(2, NLB0);
    let scan = FpgaScan::new(machine.0.path(), Mode::Af, before.boards);
    let ids: Vec<_> = scan.fpga_devices.iter().map(|it| &it.device.id).collect();
    assert_eq!(ids, ["dfl-port.0", "dfl-port.1"]);
    let problems = Vec::from_iter(&scan.problems);
    assert!(problems[0].ends_with("dfl-port.0/afu_id: it holds no ID in hex"));
    assert!(problems[1].contains("region2/dfl-fme.*"), "{problems:?}");

    let class = machine.0.path().join("sys/class/fpga_region");
    fs::remove_dir_all(&class).unwrap();
    fs::write(&class, "").unwrap();
    let blind = FpgaScan::new(machine.0.path(), Mode::Af, scan.boards);
    assert_eq!(blind.fpga_devices, scan.fpga_devices);
    let blind = FpgaScan::new(machine.0.path(), Mode::Af, blind.boards);
    let health: Vec<_> = blind
        .fpga_devices
        .iter()
        .map(|it| it.device.healthy)
        .collect();
    assert_eq!(health, [false, true]);
    fs::remove_file(class).unwrap();
    assert_eq!(
        FpgaScan::new(machine.0.path(), Mode::Af, blind.boards).fpga_devices,
        []
    );
}

#[test]
fn a_region_is_not_granted_without_its_hook() {
    let machine = FakeFpgaHost::new(OPAE);
    machine.add_card(0, INTERFACE, NLB0);
    fs::write(machine.place("var/run/cdi"), "").unwrap();
    assert!(!machine.look(Mode::Region).fpga_devices[0].device.healthy);
    let refusal = allocate(
        &machine.look(Mode::Region),
        REGION,
        &["intel-fpga-fme.0".into()],
    );
    assert!(
        refusal
            .unwrap_err()
            .starts_with("cannot write the CDI spec")
    );
}

#[tokio::test]
async fn the_annotation_beats_the_flag_and_outlives_a_restart_and_a_typo() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("mode.json");
    let master = watch::Sender::new(None);
    let say = |mode: &str| {
        master.send_replace(Some(NodeSettings {
            fpga_mode: mode.into(),
            ..NodeSettings::default()
        }));
    };
    let mut selector = ModeSelector::open(Mode::Af, file.clone(), master.subscribe()).await;
    assert_eq!(selector.mode(), Mode::Af);
    say("regiondevel");
    selector.changed().await;
    let saved = r#"{"version":1,"saved":{"annotated":"regiondevel"}}"#;
    assert_eq!(fs::read_to_string(&file).unwrap(), saved);

    say("Region");
    let mut selector = ModeSelector::open(Mode::Af, file.clone(), master.subscribe()).await;
    assert!(timeout(Duration::ZERO, selector.changed()).await.is_err());
    assert_eq!(selector.mode(), Mode::Regiondevel);
    say("");
    selector.changed().await;
    assert!(selector.mode() == Mode::Af && !file.exists());
}

#[tokio::test(start_paused = true)]
async fn a_first_start_waits_for_the_master_but_not_forever() {
    let folder = TempDir::new().unwrap();
    let master = watch::Sender::new(None);
    let mut selector =
        ModeSelector::open(Mode::Af, folder.path().join("m"), master.subscribe()).await;
    assert!(
        timeout(Duration::from_secs(10), selector.wait_for_settings())
            .await
            .is_err()
    );
    timeout(Duration::from_secs(20), selector.wait_for_settings())
        .await
        .unwrap();
    master.send_replace(Some(NodeSettings {
        fpga_mode: "region".into(),
        ..NodeSettings::default()
    }));
    selector.wait_for_settings().await;
    assert_eq!(selector.mode(), Mode::Region);
}
