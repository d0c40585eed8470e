use std::{fs, os::unix::fs::symlink};

use jiff::Timestamp;

use super::{sysfs::Port, *};

#[derive(Default)]
struct Adapters {
    history: PortHistory,
    faults: Faults,
    boot: u32,
    link_downed: u64,
}

impl Adapters {
    /// Port `i` is letter `i` of `states`: `u`p, `d`own, `?` for unreadable, `-` for absent, or in
    /// upper case a virtual function. Returns the faults, after a restart of the worker.
    fn poll(&mut self, states: &str, second: i64) -> String {
        let port = |(index, state): (usize, char)| Port {
            device: format!("mlx5_{index}"),
            number: 1,
            is_virtual_function: state.is_uppercase(),
            state: match state.to_ascii_lowercase() {
                'u' => Some("ACTIVE".into()),
                'd' => Some("DOWN".into()),
                _ => None,
            },
            link_downed: Some(self.link_downed).filter(|_| index == 0),
            ..Port::default()
        };
        let ports: Vec<_> = states
            .chars()
            .enumerate()
            .filter(|it| it.1 != '-')
            .map(port)
            .collect();
        let (boot, now) = (
            self.boot.to_string(),
            Timestamp::from_second(second).unwrap(),
        );
        self.history
            .update(&mut self.faults, Some(&ports), Some(&boot), now);
        self.history = serde_json::from_value(serde_json::json!(self.history)).unwrap();
        let unhealthy = report::unhealthy_reasons(&self.faults).into_iter();
        unhealthy
            .map(|(port, it)| format!("{port}: {}", it.reason))
            .collect::<Vec<_>>()
            .join("; ")
    }
}

#[test]
fn only_a_physical_port_that_was_up_can_fail() {
    let mut node = Adapters::default();
    for (states, second) in [("uuudU", 0), ("d-?dD", 2)] {
        assert_eq!(node.poll(states, second), "");
    }
    let both = "mlx5_0/1: the port is down; mlx5_1/1: the port has vanished";
    assert_eq!(node.poll("d-?d-", 6), both);
    assert_eq!(node.faults.faults[0].first_seen.as_second(), 2);
    node.boot += 1;
    assert_eq!(node.poll("??ud-", 100), both);
    assert_eq!(node.poll("uuud-", 102), "");
}

#[test]
fn a_cleared_port_is_no_longer_expected_until_it_is_up_again() {
    let mut node = Adapters::default();
    for (states, second) in [("uu", 0), ("du", 2), ("du", 6)] {
        node.poll(states, second);
    }
    assert_eq!(node.faults.clear(Some("mlx5_0/1")).len(), 1);
    for (states, second) in [("du", 8), ("du", 99), ("uu", 100), ("du", 102)] {
        assert_eq!(node.poll(states, second), "");
    }
    assert_eq!(node.poll("du", 106), "mlx5_0/1: the port is down");
}

#[test]
fn a_port_flaps_at_its_third_break_seen_or_counted_and_until_ten_quiet_minutes() {
    let mut node = Adapters::default();
    for (states, second, link_downed) in [("u", 0, 7), ("d", 2, 8), ("u", 4, 8), ("u", 6, 9)] {
        node.link_downed = link_downed;
        assert_eq!(node.poll(states, second), "");
    }
    for (states, second) in [
        ("d", 8),
        ("d", 20),
        ("u", 22),
        ("d", 607),
        ("u", 609),
        ("u", 1206),
    ] {
        assert_eq!(
            node.poll(states, second),
            "mlx5_0/1: the port keeps going down",
            "{second}"
        );
    }
    assert_eq!(node.poll("u", 1207), "");
}

#[test]
fn after_a_boot_ports_get_time_to_come_up_and_a_machine_without_any_has_no_fault() {
    for (after, expected) in [("ud", "mlx5_1/1: the port is down"), ("--", "")] {
        let mut node = Adapters::default();
        node.poll("uu", 0);
        node.boot += 1;
        for (states, second) in [("--", 100), (after, 699)] {
            assert_eq!(node.poll(states, second), "");
        }
        assert_eq!(node.poll(after, 700), expected);
        assert_eq!(node.history.is_empty(), expected.is_empty());
    }
}

#[test]
fn after_a_boot_a_port_may_move_or_have_its_driver_reloaded() {
    for (polls, expected) in [
        (&["-u", "-u"][..], ""),
        (&["u", "-", "-", "u"], ""),
        (&["u", "-", "-", "-"], "mlx5_0/1: the port has vanished"),
    ] {
        let mut node = Adapters::default();
        node.poll("u", 0);
        node.boot += 1;
        for (states, second) in polls.iter().zip([100, 102, 110, 112]) {
            assert_eq!(node.poll(states, second), "", "{polls:?}");
        }
        assert_eq!(node.poll(polls.last().unwrap(), 800), expected, "{polls:?}");
    }
}

#[test]
fn breaks_that_were_counted_while_no_worker_ran_are_no_flap() {
    let mut node = Adapters::default();
    node.poll("u", 0);
    node.history.forget_counts();
    node.link_downed = 3;
    assert_eq!(node.poll("u", 9000), "");
    node.link_downed = 6;
    assert_eq!(node.poll("u", 9002), "mlx5_0/1: the port keeps going down");
}

#[test]
fn an_adapter_is_handed_over_to_vfio_or_in_exclusive_mode() {
    let root = tempfile::tempdir().unwrap();
    for (address, driver) in [("a", "vfio-pci"), ("b", "mlx5_core")] {
        let device = root.path().join("sys/bus/pci/devices").join(address);
        fs::create_dir_all(&device).unwrap();
        symlink(format!("../../drivers/{driver}"), device.join("driver")).unwrap();
    }
    let parameters = root.path().join("sys/module/ib_core/parameters");
    fs::create_dir_all(&parameters).unwrap();
    for (shared, expected) in [("Y\n", &["a/1"][..]), ("N\n", &["a/1", "b/1"])] {
        fs::write(parameters.join("netns_mode"), shared).unwrap();
        let keys = ["a/1", "b/1", "gone/1"].map(String::from).into();
        assert_eq!(
            Vec::from_iter(sysfs::handed_over(root.path(), keys)),
            expected
        );
    }
}

#[test]
fn sysfs_gives_the_set_and_its_text_is_bounded() {
    let root = tempfile::tempdir().unwrap();
    let found = || {
        let ports = PortScan::read(root.path()).ports;
        report::findings(
            ports.as_ref().map(Option::as_deref).map_err(String::as_str),
            &Faults::default(),
        )
    };
    assert_eq!(found().features.iter().count(), 0);
    let (class, junk) = (
        root.path().join("sys/class/infiniband"),
        "\x1b[2J".repeat(9999),
    );
    for (device, values) in [
        (
            "mlx5_0",
            ["4: ACTIVE\n", "400 Gb/sec (4X NDR)\n", "InfiniBand\n"],
        ),
        (
            "mlx5_1",
            ["1: DOWN\n", "2.5 Gb/sec (1X SDR)\n", "Ethernet\n"],
        ),
        ("mlx5_2", [junk.as_str(); 3]),
    ] {
        fs::create_dir_all(class.join(device).join("ports/1")).unwrap();
        for (name, value) in ["state", "rate", "link_layer"].into_iter().zip(values) {
            fs::write(class.join(device).join("ports/1").join(name), value).unwrap();
        }
    }
    fs::create_dir_all(root.path().join("sys/devices/0000:1a:00.2/physfn")).unwrap();
    symlink("../../../devices/0000:1a:00.2", class.join("mlx5_1/device")).unwrap();

    let findings = found();
    let instances = findings
        .features
        .get("rdma.port")
        .unwrap()
        .instances
        .clone()
        .unwrap();
    let line = |index: usize| {
        instances[index]
            .iter()
            .map(|it| it.1)
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(line(0), "mlx5_0 healthy InfiniBand 1 400 none ACTIVE false");
    assert_eq!(line(1), "mlx5_1 healthy Ethernet 1 2 none DOWN true");
    assert!(line(2).len() < 100 && !line(2).contains('\x1b'));
    assert_eq!(
        findings.warnings,
        ["cannot read the state of RDMA port mlx5_2/1"]
    );
}
