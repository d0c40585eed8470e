use std::{fs, thread};

use jiff::Timestamp;

use super::{xid::Remedy, *};
use crate::devices::{
    faults::file::{Error, FaultFile},
    nvidia::{
        inventory::{Gpu, Mig, MigDevice},
        nvml::protocol::GpuEvent,
    },
};

const RESET: Option<Recovery> = Some(Recovery::Reset);
const NOTHING: Option<Recovery> = Some(Recovery::Nothing);

fn policy(variables: &[(&str, &str)]) -> HealthPolicy {
    HealthPolicy::parse(|name| {
        variables
            .iter()
            .find(|it| it.0 == name)
            .map(|it| it.1.to_owned())
    })
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// One GPU, with MIG devices named for their GPU instance and compute instance.
#[derive(Clone)]
struct HealthFixture {
    inventory: Inventory,
    faults: Faults,
    policy: HealthPolicy,
}

impl HealthFixture {
    fn new() -> Self {
        let devices = [(1, 0), (1, 1), (2, 0)].map(|(gpu_instance, compute_instance)| MigDevice {
            uuid: format!("{gpu_instance}/{compute_instance}"),
            gpu_instance,
            compute_instance,
            ..MigDevice::default()
        });
        let gpu = Gpu {
            uuid: "gpu".into(),
            mig: Mig::Enabled(devices.into()),
            ..Gpu::default()
        };
        Self {
            inventory: Inventory {
                gpus: vec![gpu],
                ..Inventory::default()
            },
            faults: Faults::default(),
            policy: HealthPolicy::default(),
        }
    }

    fn hit(mut self, xid: Option<u64>, instance: (Option<u32>, Option<u32>), second: i64) -> Self {
        let (gpu_instance, compute_instance) = instance;
        let event = GpuEvent {
            gpu: "gpu".into(),
            xid,
            gpu_instance,
            compute_instance,
        };
        let gpu = self.inventory.gpus.first();
        record(
            &mut self.faults,
            &event,
            gpu,
            &self.policy,
            (Some("boot"), at(second)),
        );
        self
    }

    fn xid(self, xid: u64) -> Self {
        self.hit(Some(xid), (None, None), 0)
    }

    fn probe(&mut self, recovery: Option<Recovery>, second: i64) -> UnhealthyReasons {
        let probes = ProbeResults::from([(
            "gpu".into(),
            ProbeResult {
                recovery,
                cannot_subscribe: false,
            },
        )]);
        drop_resolved(
            &mut self.faults,
            &self.inventory,
            &probes,
            &self.policy,
            at(second),
        );
        unhealthy_reasons(&self.inventory, &probes, &self.faults, &self.policy)
    }

    fn out(&mut self) -> Vec<String> {
        self.probe(None, 0).into_keys().collect()
    }
}

#[test]
fn a_programs_error_or_a_contained_one_leaves_the_gpu_in_service() {
    for xid in [13, 31, 43, 45, 63, 68, 94, 109, 154] {
        assert_eq!(
            HealthFixture::new()
                .xid(xid)
                .probe(Some(Recovery::Maintenance), 0),
            [].into()
        );
    }
}

#[test]
fn an_xid_reaches_the_instances_that_it_names_or_else_the_whole_gpu() {
    let out = |xid, instance| HealthFixture::new().hit(Some(xid), instance, 0).out();
    assert_eq!(out(95, (Some(1), Some(1))), ["1/1"]);
    assert_eq!(out(95, (Some(1), None)), ["1/0", "1/1"]);
    assert_eq!(out(95, (None, None)), ["gpu"]);
    assert_eq!(out(95, (Some(0), Some(0))), ["gpu"]);
    assert_eq!(out(79, (Some(1), Some(1))), ["gpu"]);

    let mut node = HealthFixture::new().hit(Some(95), (Some(2), Some(0)), 0);
    node.inventory.gpus[0].mig = Mig::Disabled;
    assert_eq!(node.out(), ["gpu"]);
}

#[test]
fn each_fault_clears_by_its_own_test_and_no_other() {
    let histories: [&[_]; 5] = [
        &[(NOTHING, 59)],
        &[(None, 60)],
        &[(NOTHING, 60)],
        &[(RESET, 1), (NOTHING, 2)],
        &[(RESET, 1), (RESET, 600)],
    ];
    for (xid, expected) in [
        (None, [false, true, true, true, false]),
        (Some(74), [false, false, true, true, false]),
        (Some(999), [false, false, true, true, false]),
        (Some(48), [false, false, false, true, false]),
        (Some(79), [false; 5]),
    ] {
        let clears = histories.map(|history| {
            let mut node = HealthFixture::new().hit(xid, (None, None), 0);
            for &(recovery, second) in history {
                node.probe(recovery, second);
            }
            node.faults.faults.is_empty()
        });
        assert_eq!(clears, expected, "{xid:?}");
    }
}

#[test]
fn a_repeat_starts_the_quiet_minute_again_and_a_silent_gpu_passes_no_test() {
    let mut node = HealthFixture::new().xid(74).hit(Some(74), (None, None), 50);
    assert_eq!(node.probe(NOTHING, 109)["gpu"], "Xid 74: NVLink error");
    drop_resolved(
        &mut node.faults,
        &node.inventory,
        &ProbeResults::new(),
        &node.policy,
        at(999),
    );
    assert_eq!(node.faults.faults.len(), 1);
    assert_eq!(node.probe(NOTHING, 110), [].into());
}

#[test]
fn the_most_severe_fault_gives_the_reason_and_only_a_known_reboot_ends_it() {
    let mut node = HealthFixture::new().xid(74).xid(79).xid(48);
    node.faults.forget_earlier_boots(None);
    node.faults.forget_earlier_boots(Some("boot"));
    assert_eq!(node.probe(RESET, 0)["gpu"], "Xid 79: fell off the bus");
    node.faults.forget_earlier_boots(Some("next"));
    assert_eq!(node.probe(None, 0), [].into());
}

#[test]
fn the_variables_choose_which_xids_count() {
    let (disable, enable) = ("DP_DISABLE_HEALTHCHECKS", "DP_ENABLE_HEALTHCHECKS");
    let cases: [(&[_], &[u64]); 8] = [
        (&[], &[48, 74, 79]),
        (&[(disable, " 48, 74,")], &[79]),
        (&[(disable, "ALL")], &[]),
        (&[(disable, "xids"), (enable, "13,79")], &[13, 79]),
        (&[(disable, "48"), (enable, "all")], &[13, 48, 74, 79, 94]),
        (&[("XID_CONFIG", "13, 74")], &[13, 48, 74]),
        (&[("XID_CONFIG", "13,74"), (disable, "74")], &[13, 48]),
        (&[("XID_CONFIG", "")], &[48, 74, 79]),
    ];
    for (variables, expected) in cases {
        let policy = policy(variables);
        let mut xids = vec![13, 48, 74, 79, 94];
        xids.retain(|&xid| policy.remedy(Some(xid)).is_some());
        assert_eq!(
            (&xids[..], policy.warnings()),
            (expected, &[][..]),
            "{variables:?}"
        );
    }
    let mistaken = policy(&[(disable, "48;74,79")]);
    assert!(mistaken.warnings()[0].starts_with("DP_DISABLE_HEALTHCHECKS: \"48;74\" is ignored"));
    assert_eq!(mistaken.remedy(Some(79)), None);

    let mut node = HealthFixture::new().xid(48);
    node.policy = policy(&[(disable, "all")]);
    assert_eq!(node.probe(RESET, 0), [].into());
}

#[test]
fn the_manual_has_the_table_of_xids() {
    let manual = include_str!("../../../../docs/gpu-health.md");
    let (_, table) = manual.split_once("| Xid | Reason |").unwrap();
    let mut documented = BTreeMap::new();
    for row in table
        .lines()
        .skip(2)
        .take_while(|row| !row.starts_with("| Any other"))
    {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        for range in cells[1].split(", ") {
            let (first, last) = range.split_once('–').unwrap_or((range, range));
            for xid in first.parse::<u64>().unwrap()..=last.parse().unwrap() {
                documented.insert(xid, (cells[3].to_owned(), cells[2]));
            }
        }
    }
    let row = |(remedy, reason): (Option<Remedy>, _)| {
        let name_in_manual = match remedy {
            None => "None",
            Some(Remedy::QuietMinute) => "Pause",
            Some(Remedy::DriverAgrees) => "Consult",
            Some(Remedy::Reset) => "Reset",
            Some(Remedy::Reboot) => "Reboot",
        };
        (name_in_manual.to_owned(), reason)
    };
    for xid in 0..1000 {
        let other = || row((Some(Remedy::DriverAgrees), "GPU error"));
        assert_eq!(
            documented.remove(&xid).unwrap_or_else(other),
            row(xid::look_up(xid)),
            "{xid}"
        );
    }
}

#[test]
fn a_clear_and_a_new_fault_that_cross_both_hold() {
    let base = HealthFixture::new().xid(48).xid(74);
    let worker = base.clone().xid(79).hit(Some(74), (None, None), 5);
    let mut admin = base.faults.clone();
    assert_eq!(
        admin
            .clear(Some("gpu"), base.inventory.uuids(), at(3))
            .len(),
        2
    );
    let merged = worker.faults.merged_onto(&base.faults, &admin);
    let xids: Vec<_> = merged.faults.iter().map(|fault| fault.code).collect();
    assert_eq!(
        (xids, merged.cleared),
        (vec![Some(74), Some(79)], admin.cleared)
    );
}

#[test]
fn writers_at_the_same_moment_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let file = FaultFile::new(folder.path().join("faults.json"));
    thread::scope(|scope| {
        for xid in 200..208 {
            let (ours, file) = (HealthFixture::new().xid(xid).faults, &file);
            let add =
                move |theirs: Option<&_>| ours.merged_onto(&Faults::default(), theirs.unwrap());
            scope.spawn(move || file.update(add).unwrap());
        }
    });
    assert_eq!(file.read().unwrap().faults.len(), 8);
}

#[test]
fn the_manuals_fault_file_is_read_and_a_newer_one_is_left_alone() {
    let manual = include_str!("../../../../docs/gpu-health.md");
    let sample = manual
        .split("```")
        .find(|block| block.contains("\"bootId\""))
        .unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = FaultFile::new(folder.path().join("faults.json"));
    fs::write(file.path(), sample.trim_start_matches("json")).unwrap();
    assert_eq!(file.read().unwrap().faults[0].code, Some(79));

    let newer = r#"{"version": 2, "faults": {}}"#;
    fs::write(file.path(), newer).unwrap();
    assert!(matches!(
        file.update(|_| Faults::default()),
        Err(Error::Version(_, 2))
    ));
    assert_eq!(fs::read_to_string(file.path()).unwrap(), newer);
}
