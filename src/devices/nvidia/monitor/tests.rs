use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    pci::{Card, PciScan},
    session::{HelperFailure, HelperSession},
    tracker::InventoryTracker,
};
use crate::devices::{
    faults::{Fault, Faults},
    nvidia::{
        inventory::{Gpu, Mig},
        nvml::protocol::{DriverInfo, GpuField, GpuSample, HelperMessage, ProbeFailure},
    },
};

const SECOND: Duration = Duration::from_secs(1);

/// GPU `a` is at bus ID `bus-a`, and so on.
fn sample(uuid: char, index: u32) -> GpuSample {
    let gpu = Gpu {
        index,
        minor: Some(index),
        uuid: uuid.into(),
        bus_id: format!("bus-{}", uuid.to_ascii_lowercase()),
        ..Gpu::default()
    };
    GpuSample {
        gpu,
        ..GpuSample::default()
    }
}

fn pci(cards: &str, boot_id: &str) -> PciScan {
    let mut pci = PciScan::unknown(String::new());
    pci.cards = Ok(cards
        .chars()
        .map(|it| (format!("bus-{it}"), Card::default()))
        .collect());
    pci.boot_id = Some(boot_id.into());
    pci
}

fn opened(gpu_count: u32, now: Instant) -> HelperSession {
    let mut session = HelperSession::new(now);
    let driver = DriverInfo {
        version: "550".into(),
        cuda_version: None,
        gpu_count,
    };
    session.receive(HelperMessage::Opened(driver), now);
    session
}

fn answer(session: &mut HelperSession, sample: GpuSample, now: Instant) {
    let index = sample.gpu.index;
    session.receive(
        HelperMessage::Probe {
            index,
            result: Ok(sample.into()),
        },
        now,
    );
}

/// `?` is a GPU that NVML counts, and that does not answer.
fn session(gpus: &str, now: Instant) -> HelperSession {
    let mut session = opened(gpus.len().try_into().unwrap(), now);
    for (index, uuid) in (0..).zip(gpus.chars()).filter(|it| it.1 != '?') {
        answer(&mut session, sample(uuid, index), now);
    }
    session
}

fn tracker(gpus: &str, pci: &PciScan, now: Instant) -> InventoryTracker {
    let mut tracker = InventoryTracker::default();
    tracker.update(Some(&session(gpus, now)), pci, &Faults::default(), now);
    tracker
}

#[test]
fn a_gpu_leaves_the_inventory_only_on_positive_evidence() {
    let now = Instant::now();
    let mut unreadable = pci("", "second");
    unreadable.cards = Err(String::new());
    let mut passed_through = pci("ab", "first");
    let card = passed_through
        .cards
        .as_mut()
        .unwrap()
        .get_mut("bus-b")
        .unwrap();
    card.driver = Some("vfio-pci".into());
    for (case, nvml, machine_now, is_cleared, expected) in [
        ("NVML is away", None, pci("ab", "second"), true, "ab"),
        ("it is lost", Some("a?"), pci("ab", "first"), true, "ab"),
        (
            "it did not start",
            Some("a"),
            pci("ab", "second"),
            false,
            "ab",
        ),
        (
            "it fell off the bus",
            Some("a"),
            pci("a", "first"),
            false,
            "ab",
        ),
        ("sysfs is unreadable", Some("a"), unreadable, false, "ab"),
        (
            "it is dead after a reboot",
            Some("a"),
            pci("a", "second"),
            false,
            "ab",
        ),
        (
            "a new one is in another slot",
            Some("ac"),
            pci("ac", "second"),
            false,
            "ac",
        ),
        (
            "the machine is now a smaller one",
            Some("c"),
            pci("c", "second"),
            false,
            "c",
        ),
        (
            "the machine now has no GPUs",
            None,
            pci("", "second"),
            false,
            "",
        ),
        ("it was unplugged", Some("a?"), pci("a", "first"), true, "a"),
        (
            "the driver excludes it",
            Some("a"),
            pci("ab", "first"),
            true,
            "a",
        ),
        (
            "it was replaced",
            Some("aB"),
            pci("ab", "first"),
            false,
            "aB",
        ),
        ("a guest has it", None, passed_through, false, "a"),
    ] {
        let mut tracker = tracker("ab", &pci("ab", "first"), now);
        let mut faults = Faults::default();
        faults
            .cleared
            .extend(is_cleared.then(|| ("b".into(), Timestamp::UNIX_EPOCH)));
        tracker.update(
            nvml.map(|gpus| session(gpus, now)).as_ref(),
            &machine_now,
            &faults,
            now,
        );
        let uuids: String = tracker
            .saved
            .inventory
            .gpus
            .iter()
            .map(|gpu| &*gpu.uuid)
            .collect();
        assert_eq!(uuids, expected, "{case}");
    }
}

#[test]
fn a_machines_only_gpu_is_missing_if_it_failed_before_the_reboot() {
    let (now, mut faults) = (Instant::now(), Faults::default());
    let mut tracker = tracker("a", &pci("a", "first"), now);
    faults.record(Fault::new("a", Some("first"), Timestamp::UNIX_EPOCH));
    tracker.update(None, &pci("", "second"), &faults, now);
    assert_eq!(tracker.saved.inventory.gpus.len(), 1);
}

#[test]
fn a_card_that_the_driver_is_not_meant_to_have_is_not_expected() {
    let mut pci = pci("abcde", "first");
    let inventory = tracker("a", &pci, Instant::now()).saved.inventory;
    let cards = [
        (None, "h100"),
        (Some("nvidia"), "t4"),
        (None, "h100"),
        (None, "old"),
        (Some("vfio-pci"), "h100"),
    ];
    for (card, (driver, model)) in pci.cards.as_mut().unwrap().values_mut().zip(cards) {
        (card.driver, card.model) = (driver.map(Into::into), model.into());
    }
    assert_eq!(
        pci.expected_gpus(&inventory),
        Some(["bus-a", "bus-b", "bus-c"].into())
    );
}

#[test]
fn a_gpu_that_sysfs_never_showed_goes_when_nvml_answers_without_it() {
    let (now, none) = (Instant::now(), Faults::default());
    let mut tracker = tracker("ab", &pci("", "first"), now);
    for (nvml, count) in [(None, 2), (Some("a?"), 2), (Some("a"), 1)] {
        tracker.update(
            nvml.map(|it| session(it, now)).as_ref(),
            &pci("", "second"),
            &none,
            now,
        );
        assert_eq!(tracker.saved.inventory.gpus.len(), count);
    }
}

#[test]
fn no_two_gpus_share_an_index_or_a_minor_number() {
    let (now, pci) = (Instant::now(), pci("abc", "first"));
    let mut tracker = tracker("abc", &pci, now);
    for _ in 0..2 {
        tracker.update(Some(&session("bc", now)), &pci, &Faults::default(), now);
        let gpus = tracker.saved.inventory.gpus.iter();
        let numbers: Vec<_> = gpus
            .map(|gpu| (&*gpu.uuid, gpu.index, gpu.minor.unwrap()))
            .collect();
        assert_eq!(numbers, [("b", 0, 0), ("c", 1, 1), ("a", 2, 2)]);
    }
}

#[test]
fn a_failed_query_keeps_its_field_and_an_unsupported_one_does_not() {
    let (now, pci) = (Instant::now(), pci("a", "first"));
    let mut tracker = InventoryTracker::default();
    let mut update = |sample| {
        let mut session = opened(1, now);
        answer(&mut session, sample, now);
        tracker.update(Some(&session), &pci, &Faults::default(), now);
        tracker.saved.inventory.gpus[0].clone()
    };
    let mut whole = sample('a', 0);
    whole.gpu.memory_bytes = Some(1);
    whole.gpu.compute_capability = Some((8, 0));
    whole.gpu.clique = Some("clique".into());
    let mut partial = sample('a', 0);
    partial.gpu.minor = None;
    partial.unread = vec![
        GpuField::Minor,
        GpuField::Memory,
        GpuField::ComputeCapability,
        GpuField::Clique,
    ];
    assert_eq!(update(whole), update(partial));
    assert_eq!(update(sample('a', 0)).memory_bytes, None);
}

#[test]
fn one_failed_probe_is_tolerated_unless_nvml_is_certain() {
    let (start, pci) = (Instant::now(), pci("ab", "first"));
    let (mut tracker, mut session) = (tracker("ab", &pci, start), session("ab", start));
    let now = start + 3 * SECOND;
    for (index, certain) in [(0, false), (1, true)] {
        let result = Err(ProbeFailure {
            reason: String::new(),
            certain,
            is_driver_away: false,
        });
        session.receive(HelperMessage::Probe { index, result }, now);
    }
    tracker.update(Some(&session), &pci, &Faults::default(), now);
    assert_eq!(tracker.probes(now).into_keys().collect::<Vec<_>>(), ["a"]);
    assert!(tracker.probes(start + 7 * SECOND).is_empty());
}

#[test]
fn gpus_that_start_slowly_are_waited_for_and_one_that_hangs_is_not() {
    let start = Instant::now();
    let mut session = opened(3, start);
    let mut is_settled = |second, uuid: Option<(char, u32)>| {
        let now = start + second * SECOND;
        if let Some((uuid, index)) = uuid {
            answer(&mut session, sample(uuid, index), now);
        }
        session.settle(now);
        session.settled
    };
    assert!(!is_settled(10, None) && !is_settled(11, Some(('a', 0))));
    assert!(!is_settled(13, Some(('b', 1))) && !is_settled(20, None));
    assert!(is_settled(21, None));
    assert!(session.why_replace(start + 24 * SECOND, SECOND).is_none());
    assert!(matches!(
        session.why_replace(start + 25 * SECOND, SECOND),
        Some(HelperFailure::Hung)
    ));
}

#[test]
fn a_repartitioned_gpu_does_not_count_as_answering_until_its_layout_is_recorded() {
    let (then, pci) = (Instant::now(), pci("ab", "first"));
    let (mut tracker, now) = (tracker("ab", &pci, then), then + 60 * SECOND);
    let mut early = session("a??", now);
    let mut with_mig = sample('b', 1);
    with_mig.gpu.mig = Mig::Enabled(Vec::new());
    answer(&mut early, with_mig, now);
    tracker.accept_early(&early, now);
    assert_eq!(tracker.probes(now).into_keys().collect::<Vec<_>>(), ["a"]);
}
