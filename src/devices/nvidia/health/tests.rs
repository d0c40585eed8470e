use std::{fs, thread};

use jiff::Timestamp;

use super::{xid::Remedy, *};
use crate::devices::{
    faults::file::{Error, FaultFile},
    nvidia::{
        inventory::{Gpu, Mig, MigDevice},
        nvml::protocol::{GpuEvent, NvLinkStates},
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
#[derive(Default)]
struct HealthFixture {
    readings: HealthReadings,
    /// How many seconds old the other GPU's probe is.
    neighbour_delay: i64,
    /// The addresses on the bus, if it can be read.
    bus: Option<Vec<&'static str>>,
    has_new_gpu: bool,
    links: polled::LinkHistory,
    tracker: WarningTracker,
    warnings: Vec<String>,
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
                gpus: vec![
                    gpu,
                    Gpu {
                        uuid: "other".into(),
                        name: "other".into(),
                        ..Gpu::default()
                    },
                ],
                ..Inventory::default()
            },
            ..Self::default()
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
        let probe = ProbeResult {
            at: at(second),
            recovery,
            readings: self.readings,
            cannot_subscribe: false,
        };
        // A healthy neighbour keeps a link up.
        let links = HealthReadings {
            nvlinks: Some(NvLinkStates { up: 1, down: 0 }),
            ..HealthReadings::default()
        };
        let other = ProbeResult {
            at: at(second - self.neighbour_delay),
            readings: links,
            ..ProbeResult::default()
        };
        let probes = ProbeResults::from([("gpu".into(), probe), ("other".into(), other)]);
        let evidence = polled::Evidence {
            inventory: &self.inventory,
            probes: &probes,
            bus: self.bus.clone().map(FromIterator::from_iter),
            cards: self.bus.clone().map(FromIterator::from_iter),
            has_new_gpu: self.has_new_gpu,
            is_starting: false,
            has_driver: true,
            is_listing_current: true,
            boot_id: Some("boot"),
        };
        polled::update(
            &mut self.faults,
            &mut self.links,
            &evidence,
            &self.policy,
            at(second),
        );
        self.warnings = self.tracker.update(&self.inventory, &probes, at(second));
        drop_resolved(
            &mut self.faults,
            &self.inventory,
            &probes,
            &self.policy,
            at(second),
        );
        unhealthy_reasons(
            &self.inventory,
            &probes,
            &self.faults,
            &self.policy,
            at(second),
        )
    }

    fn without_mig() -> Self {
        let mut node = Self::new();
        node.inventory.gpus[0].mig = Mig::Disabled;
        node
    }

    /// The GPU's reason and repair after a probe with these readings, which are given as JSON.
    fn reads(&mut self, readings: &str, second: i64) -> String {
        self.readings = serde_json::from_str(readings).unwrap();
        let unhealthy = self.probe(
            self.readings.recovery_action.map(Recovery::of_action),
            second,
        );
        unhealthy
            .get("gpu")
            .map(|it| format!("{}: {}", it.reason, it.repair.name()))
            .unwrap_or_default()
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
            node.faults.faults.iter().all(|it| it.check.is_some())
        });
        assert_eq!(clears, expected, "{xid:?}");
    }
}

#[test]
fn a_repeat_starts_the_quiet_minute_again_and_a_silent_gpu_passes_no_test() {
    let mut node = HealthFixture::new().xid(74).hit(Some(74), (None, None), 50);
    assert_eq!(
        node.probe(NOTHING, 109)["gpu"].reason,
        "Xid 74: NVLink error"
    );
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
    assert_eq!(
        node.probe(RESET, 0)["gpu"].reason,
        "Xid 79: fell off the bus"
    );
    node.faults.forget_earlier_boots(Some("next"));
    assert_eq!(node.probe(None, 0), [].into());

    let mut node = HealthFixture::new().xid(64);
    node.faults.forget_earlier_boots(Some("next"));
    assert_eq!(node.out(), ["gpu"]);
}

#[test]
fn the_recovery_action_decides_when_an_xid_is_over() {
    let action = |action: u32| format!(r#"{{"recoveryAction": {action}}}"#);
    for (xid, actions, expected) in [
        (149, &[4, 4][..], "Xid 149: NVLink error: reset"),
        (149, &[6, 0], ""),
        (149, &[5, 5], "Xid 149: NVLink error: reset"),
        (149, &[9, 0], ""),
        (13, &[7], "the driver asks for a reboot: reboot"),
        (13, &[3], ""),
        (48, &[4, 0], ""),
        (48, &[2], "Xid 48: double-bit memory error: reboot"),
        (95, &[3, 0], "Xid 95: uncontained memory error: reset"),
        (
            64,
            &[1, 0],
            "Xid 64: bad memory could not be retired: replace",
        ),
    ] {
        let mut node = HealthFixture::without_mig().xid(xid);
        let states = (1..)
            .zip(actions)
            .map(|(step, &it)| node.reads(&action(it), 100 * step));
        assert_eq!(
            states.collect::<Vec<_>>().pop().unwrap(),
            expected,
            "{xid} {actions:?}"
        );
    }
}

#[test]
fn a_request_in_the_log_is_not_taken_back_by_an_older_probe() {
    let mut node = HealthFixture::without_mig().xid(48);
    record_recovery_action(
        &mut node.faults,
        "gpu",
        4,
        &node.policy,
        (Some("boot"), at(10)),
    );
    node.probe(NOTHING, 9);
    assert_eq!(node.faults.faults.len(), 2);
    assert_eq!(node.probe(NOTHING, 12), [].into());
}

#[test]
fn each_polled_fault_ends_only_when_its_own_query_passes() {
    let fabric = |status, mask, summary| {
        format!(
            r#""fabric": {{"state": 3, "status": {status}, "healthMask": {mask}, "healthSummary": {summary}}}"#
        )
    };
    let remaps = |failed| {
        format!(r#""rowRemaps": {{"uncorrectable": 8, "pending": false, "failed": {failed}}}"#)
    };
    let field = |name, bad, good| [bad, good].map(|value| format!(r#""{name}": {value}"#));
    let sound = fabric(0, 0x1aa, 1);
    for (check, [bad, good], outlasts_reboot) in [
        (
            Check::ResetRequest,
            field("recoveryAction", "4", "0"),
            false,
        ),
        (
            Check::RebootRequest,
            field("recoveryAction", "2", "0"),
            false,
        ),
        (
            Check::UncorrectedEcc,
            field("uncorrectedErrors", "1", "0"),
            false,
        ),
        (Check::RowRemap, [remaps(true), remaps(false)], true),
        (Check::RetiredPages, field("retiredPages", "63", "62"), true),
        (
            Check::SramThreshold,
            field("sramThresholdExceeded", "true", "false"),
            true,
        ),
        (
            Check::UnrepairableMemory,
            field("unrepairableMemory", "true", "false"),
            true,
        ),
        (
            Check::FabricRegistration,
            [fabric(10, 0, 0), fabric(3, 0, 0)],
            true,
        ),
        (
            Check::FabricHealth,
            [fabric(0, 0x19a, 0), sound.clone()],
            true,
        ),
        (
            Check::FabricHealth,
            [fabric(0, 0x4aa, 0), sound.clone()],
            true,
        ),
        (
            Check::FabricHealth,
            [fabric(0, 0x1a6, 0), fabric(0, 0x1a6, 1)],
            true,
        ),
        (
            Check::FabricHealth,
            [fabric(0, 0, 2), fabric(0, 0x1a9, 3)],
            true,
        ),
    ] {
        let [bad, good] = [bad, good].map(|it| format!("{{{it}}}"));
        let consequence = check.consequence();
        let expected = format!("{}: {}", consequence.reason, consequence.repair.name());
        let mut node = HealthFixture::new();
        for (second, readings, state) in [
            (0, &*good, ""),
            (3, &bad, &expected),
            (6, "{}", &expected),
            (9, &good, ""),
        ] {
            assert_eq!(node.reads(readings, second), state, "{bad} at {second}");
        }
        node.reads(&bad, 12);
        node.faults.forget_earlier_boots(Some("next"));
        assert_eq!(!node.reads("{}", 15).is_empty(), outlasts_reboot, "{bad}");
        for disabled in ["all", &check.name().to_lowercase()] {
            node.policy = policy(&[("DP_DISABLE_HEALTHCHECKS", disabled)]);
            assert_eq!(node.reads(&bad, 18), "", "{bad}");
        }
    }
}

#[test]
fn only_an_nvlink_that_was_up_is_a_fault_and_none_with_mig() {
    let links =
        |up, down| format!(r#"{{"recoveryAction": 0, "nvlinks": {{"up": {up}, "down": {down}}}}}"#);
    let mut node = HealthFixture::without_mig();
    assert_eq!(node.reads(&links(0b011, 0b100), 0), "");
    node.neighbour_delay = 4;
    for second in [3, 6] {
        assert_eq!(node.reads(&links(0b001, 0b110), second), "");
    }
    assert_eq!(
        node.reads(&links(0b001, 0b110), 9),
        "NVLink 1 is down: inspect"
    );
    assert_eq!(node.reads(&links(0b011, 0b100), 12), "");
    node.reads(&links(0b001, 0b110), 15);
    node.reads(&links(0b001, 0b110), 21);
    assert_eq!(node.faults.clear(None).len(), 1);
    assert_eq!(node.reads(&links(0b001, 0b110), 30), "");
    node.inventory = HealthFixture::new().inventory;
    assert_eq!(node.reads(&links(0, 0b111), 40), "");

    // The neighbour has link 0 up, and link 1 leads nowhere.
    let mut node = HealthFixture::without_mig().xid(74);
    node.inventory.gpus[1].name.clear();
    assert_eq!(
        node.reads(&links(0b00, 0b11), 61),
        "Xid 74: NVLink error: wait"
    );
    assert_eq!(node.reads(&links(0b01, 0b10), 64), "");
}

#[test]
fn a_card_that_never_started_stays_a_fault_when_it_leaves_the_bus_until_another_comes() {
    let mut node = HealthFixture::new();
    for (gpu, bus_id) in node.inventory.gpus.iter_mut().zip(["a", "b"]) {
        gpu.bus_id = bus_id.into();
    }
    for bus in [vec!["a", "b", "c"], vec!["a", "b"]] {
        node.bus = Some(bus);
        assert_eq!(node.out(), ["c"]);
    }
    node.has_new_gpu = true;
    assert_eq!(node.out(), [""; 0]);
}

#[test]
fn a_clear_of_a_gpu_that_is_on_the_bus_does_not_excuse_its_later_absence() {
    for (bus, is_kept) in [(vec!["a"], false), (vec![], true)] {
        let mut node = HealthFixture::new();
        let silent = Gpu {
            uuid: "silent".into(),
            bus_id: "a".into(),
            ..Gpu::default()
        };
        node.inventory.gpus.push(silent);
        node.bus = Some(bus);
        node.faults.cleared.insert("silent".into(), at(0));
        node.probe(None, 1);
        assert_eq!(node.faults.cleared.contains_key("silent"), is_kept);
    }
}

#[test]
fn signs_of_trouble_are_warnings_that_end() {
    let before = r#"{"pcieReplays": 900, "nvlinkErrors": 5, "clockEvents": 5}"#;
    for (readings, expected) in [
        (
            r#"{"pcieReplays": 931, "nvlinkErrors": 0, "clockEvents": 39}"#,
            None,
        ),
        (r#"{"pcieReplays": 932}"#, Some("replays")),
        (r#"{"nvlinkErrors": 6}"#, Some("NVLinks have had errors")),
        (r#"{"clockEvents": 64}"#, Some("hardware slowdown")),
        (r#"{"recoveryAction": 5}"#, Some("IMEX")),
        (r#"{"recoveryAction": 12}"#, Some("recovery action 12")),
        (r#"{"retirementPending": true}"#, Some("pending")),
        (
            r#"{"rowRemaps": {"uncorrectable": 1, "pending": true, "failed": false}}"#,
            Some("pending"),
        ),
        (
            r#"{"fabric": {"state": 1, "status": 0, "healthMask": 0, "healthSummary": 0}}"#,
            Some("not registered"),
        ),
        (
            r#"{"fabric": {"state": 3, "status": 0, "healthMask": 1, "healthSummary": 0}}"#,
            Some("degraded"),
        ),
    ] {
        let mut node = HealthFixture::new();
        node.reads(before, 0);
        assert_eq!(node.reads(readings, 3), "", "{readings}");
        assert_eq!(
            node.warnings.len(),
            usize::from(expected.is_some()),
            "{readings}"
        );
        assert!(
            node.warnings
                .concat()
                .contains(expected.unwrap_or_default()),
            "{readings}"
        );
        node.reads(before, 603);
        assert_eq!(node.warnings, [""; 0], "{readings}");
    }
}

#[test]
fn a_harmless_xid_is_a_warning_at_its_fifth_burst_in_a_day() {
    let mut node = HealthFixture::new();
    for second in 0..=720 {
        assert_eq!(node.warnings, [""; 0]);
        for xid in [31, 45] {
            node.tracker
                .add_xid(&node.inventory.gpus[0], xid, at(second));
        }
        node.probe(None, second);
    }
    assert_eq!(
        node.warnings,
        ["GPU 0: Xid 31: a program failed, at least 5 times in a day"]
    );
    node.probe(None, 24 * 3600);
    assert_eq!(node.warnings, [""; 0]);
}

#[test]
fn the_manual_has_the_table_of_checks() {
    let manual = include_str!("../../../../docs/gpu-health.md");
    for check in Check::ALL {
        let row = manual
            .lines()
            .find(|row| row.starts_with(&format!("| `{}` |", check.name())));
        let repair = check.consequence().repair.name();
        assert!(
            row.is_some_and(|row| row.contains(&format!("| {repair} |"))),
            "{check:?}"
        );
    }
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
            Some(Remedy::Replace) => "Replace",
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
    let worker = HealthFixture::new()
        .xid(48)
        .xid(74)
        .xid(79)
        .hit(Some(74), (None, None), 5);
    let mut admin = base.faults.clone();
    assert_eq!(admin.clear(Some("gpu")).len(), 2);
    admin.cleared.insert("gpu".into(), at(3));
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
