use proptest::{collection::vec, prelude::*, sample::subsequence, test_runner::RngSeed};

use super::{links::score, *};
use crate::devices::nvidia::{
    config::AllocationPolicy as Policy,
    inventory::{Ancestor, Gpu, Link},
};

const ANCESTORS: [Ancestor; 6] = [
    Ancestor::System,
    Ancestor::NumaNode,
    Ancestor::HostBridge,
    Ancestor::SeveralSwitches,
    Ancestor::OneSwitch,
    Ancestor::Board,
];

/// `link` gets the lower index first, and gives the links and a place in `ANCESTORS`.
fn machine(count: usize, link: impl Fn(usize, usize) -> (u32, usize)) -> Vec<Gpu> {
    let gpu = |one: usize| Gpu {
        index: one.try_into().unwrap(),
        uuid: format!("GPU-{one}"),
        links: (0..count)
            .filter(|&other| other != one)
            .map(|other| {
                let (nvlinks, ancestor) = link(one.min(other), one.max(other));
                let ancestor = Some(ANCESTORS[ancestor]);
                (format!("GPU-{other}"), Link { nvlinks, ancestor })
            })
            .collect(),
        ..Gpu::default()
    };
    (0..count).map(gpu).collect()
}

fn choose(gpus: &[Gpu], required: &[usize], size: usize) -> Vec<usize> {
    let mut chosen = by_links(&Vec::from_iter(gpus), required, size);
    chosen.sort_unstable();
    chosen
}

fn within(gpus: &[Gpu], group: &[usize]) -> u32 {
    let row = |&one: &usize| -> u32 {
        let later = group.iter().filter(|&&other| other > one);
        later.map(|&other| score(&gpus[one], &gpus[other])).sum()
    };
    group.iter().map(row).sum()
}

/// Every way to deal `count` GPUs into groups of `size` and a smaller remainder.
fn splits(count: usize, size: usize) -> Vec<Vec<Vec<usize>>> {
    let mut splits = vec![Vec::<Vec<usize>>::new()];
    for gpu in 0..count {
        let mut longer = Vec::new();
        for split in splits {
            for group in (0..split.len()).filter(|&group| split[group].len() < size) {
                let mut split = split.clone();
                split[group].push(gpu);
                longer.push(split);
            }
            if split.len() < count.div_ceil(size) {
                longer.push([split, vec![vec![gpu]]].concat());
            }
        }
        splits = longer;
    }
    splits.retain(|split| split.iter().filter(|group| group.len() < size).count() <= 1);
    splits
}

#[test]
fn a_pair_scores_100_for_each_nvlink_and_up_to_60_for_pci() {
    for (link, expected) in [((0, 0), 10), ((0, 3), 40), ((2, 5), 260), ((99, 1), 1820)] {
        let gpus = machine(2, |_, _| link);
        assert_eq!(score(&gpus[0], &gpus[1]), expected);
    }
}

#[test]
fn the_closest_pair_is_passed_over_if_it_would_strand_the_rest() {
    let chain = machine(4, |one, other| match (one, other) {
        (1, 2) => (4, 0),
        (0, 1) => (2, 0),
        (2, 3) => (3, 0),
        _ => (0, 0),
    });
    assert_eq!(choose(&chain, &[], 2), [2, 3]);
    assert_eq!(choose(&chain, &[1], 2), [0, 1]);
    assert_eq!(choose(&chain, &[], 3), [1, 2, 3]);
}

#[test]
fn a_single_gpu_does_not_break_up_a_linked_pair() {
    let gpus = machine(3, |one, other| (u32::from((one, other) == (0, 1)), 0));
    assert_eq!(choose(&gpus, &[], 1), [2]);
}

#[test]
fn the_order_of_the_offer_does_not_change_the_choice() {
    let gpus = machine(8, |_, _| (0, 0));
    let backwards: Vec<_> = gpus.iter().rev().collect();
    assert_eq!(by_links(&backwards, &[2], 3), [7, 6, 2]);
}

#[test]
fn a_request_that_cannot_be_met_gets_what_it_requires() {
    let gpus = machine(3, |_, _| (1, 0));
    assert_eq!(choose(&gpus, &[1], 4), [1]);
    assert_eq!(choose(&gpus, &[0, 1], 1), [0, 1]);
    assert_eq!(choose(&[], &[], 0), [0; 0]);
}

#[test]
fn groups_stay_on_one_nvlink_island_on_machines_of_any_size() {
    for count in [16, 24, 72] {
        let islands = count / 8;
        let link = |one, other| (u32::from(one % islands == other % islands), 0);
        let gpus = machine(count, link);
        for size in [2, 4, 8] {
            let chosen = choose(&gpus, &[count - 1], size);
            assert_eq!((chosen.len(), chosen.last()), (size, Some(&(count - 1))));
            assert!(chosen.iter().all(|gpu| gpu % islands == islands - 1));
            assert!(chosen.is_sorted_by(|one, other| one < other));
        }
    }
}

/// `replicas` IDs for each MIG device of each GPU; with no MIG devices, for each GPU.
fn slots(gpus: u32, migs: u32, replicas: usize) -> Vec<HardwareSlot> {
    let of_gpu = |gpu| {
        let mig = move |mig| (migs > 0).then_some(mig);
        (0..migs.max(1)).flat_map(move |index| {
            vec![
                HardwareSlot {
                    gpu,
                    mig: mig(index)
                };
                replicas
            ]
        })
    };
    (0..gpus).flat_map(of_gpu).collect()
}

#[test]
fn replicas_are_spread_over_gpus_or_packed_on_one() {
    // One of the second GPU's three replicas is taken.
    let (slots, available) = (slots(3, 0, 3), [8, 7, 6, 5, 4, 2, 1, 0]);
    let choose = |policy| by_use(&slots, &available, &[], 3, policy);
    assert_eq!(choose(Policy::Distributed), [0, 6, 4]);
    assert_eq!(choose(Policy::Packed), [4, 5, 0]);
}

#[test]
fn mig_devices_are_spread_or_packed_by_their_gpu() {
    let (slots, available) = (slots(3, 3, 1), [0, 1, 2, 4, 5, 6, 7, 8]);
    let choose = |policy| by_use(&slots, &available, &[], 2, policy);
    assert_eq!(choose(Policy::Distributed), [0, 6]);
    assert_eq!(choose(Policy::Packed), [4, 5]);
}

#[test]
fn thousands_of_replicas_are_dealt_evenly() {
    let slots = slots(8, 7, 100);
    let all: Vec<_> = (0..slots.len()).collect();
    let mut chosen = by_use(&slots, &all, &[], slots.len() / 2, Policy::Distributed);
    chosen.sort_unstable();
    assert!(
        chosen
            .into_iter()
            .eq(all.into_iter().filter(|id| id % 100 < 50))
    );
}

fn link_requests() -> impl Strategy<Value = (Vec<Gpu>, Vec<usize>, usize)> {
    (1..=9_usize)
        .prop_flat_map(|count| (Just(count), 1..=count))
        .prop_flat_map(|(count, size)| {
            let links = vec((prop_oneof![Just(0), 0..4_u32], 0..6_usize), count * count);
            let gpus = links.prop_map(move |links| machine(count, |a, b| links[a * count + b]));
            let required = subsequence((0..count).collect::<Vec<_>>(), 0..=size.min(2));
            (gpus, required, Just(size))
        })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_split_of_the_gpus_has_a_better_group((gpus, required, size) in link_requests()) {
        let chosen = choose(&gpus, &required, size);
        let mut ranked = Vec::new();
        for split in splits(gpus.len(), size) {
            let sum: u32 = split.iter().map(|group| within(&gpus, group)).sum();
            for group in split {
                if group.len() == size && required.iter().all(|gpu| group.contains(gpu)) {
                    ranked.push(((sum, within(&gpus, &group)), group));
                }
            }
        }
        let best = ranked.iter().map(|(rank, _)| *rank).max().unwrap();
        prop_assert!(ranked.contains(&(best, chosen)));
    }

    #[test]
    fn each_replica_is_the_best_that_was_left(
        (gpus, migs, replicas) in (1..4_u32, 0..4_u32, 1..5_usize),
        states in vec(0..8_u8, 36),
        size in 0..20_usize,
        packed: bool,
    ) {
        let slots = slots(gpus, migs, replicas);
        let ids = |wanted: fn(u8) -> bool| -> Vec<_> {
            (0..slots.len()).filter(|&id| wanted(states[id])).collect()
        };
        let (available, required) = (ids(|state| state > 1), ids(|state| state == 7));
        let mut expected = required.clone();
        while expected.len() < size {
            let is_free = |id: &usize| available.contains(id) && !expected.contains(id);
            let taken = |near: &dyn Fn(HardwareSlot) -> bool| {
                let count = (0..slots.len()).filter(|id| !is_free(id) && near(slots[*id])).count();
                if packed { usize::MAX - count } else { count }
            };
            let rank = |&id: &usize| {
                let own = slots[id];
                let picked = expected[required.len()..].iter().filter(|&&id| slots[id] == own);
                (taken(&|slot| slot == own), picked.count(), taken(&|slot| slot.gpu == own.gpu))
            };
            let Some(best) = (0..slots.len()).filter(is_free).min_by_key(rank) else { break };
            expected.push(best);
        }
        let policy = if packed { Policy::Packed } else { Policy::Distributed };
        let backwards: Vec<_> = available.into_iter().rev().collect();
        prop_assert_eq!(by_use(&slots, &backwards, &required, size, policy), expected);
    }
}
