//! Chooses whole GPUs that are close to each other, and leaves close ones for the pods to come.

use std::cmp::Reverse;

use crate::devices::nvidia::inventory::{Ancestor, Gpu};

/// Up to this many GPUs the answer is the best there is. The tables have a row for each subset.
const MAX_EXACT_GPUS: usize = 16;
/// Past that, how many groups are grown and compared.
const MAX_SEEDS: usize = 64;
const MAX_NVLINKS: u32 = 18;

/// The score of each pair of GPUs.
type PairScores = Vec<Vec<u32>>;

/// The best `size` of `gpus`, as positions in it, with `required` among them. Where there is no
/// such group, the answer is `required`.
pub fn by_links(gpus: &[&Gpu], required: &[usize], size: usize) -> Vec<usize> {
    if size <= required.len() || size > gpus.len() {
        return required.to_vec();
    }
    let mut sorted: Vec<_> = gpus.iter().copied().enumerate().collect();
    sorted.sort_by_key(|(_, gpu)| gpu.index);
    let row = |one| sorted.iter().map(|(_, other)| score(one, other)).collect();
    let pairs: PairScores = sorted.iter().map(|(_, gpu)| row(gpu)).collect();
    let required: Vec<_> = (0..sorted.len())
        .filter(|&gpu| required.contains(&sorted[gpu].0))
        .collect();

    let group = if gpus.len() <= MAX_EXACT_GPUS {
        Splits::new(&pairs, size).best_group(&required)
    } else {
        best_grown(&pairs, &required, size)
    };
    group.into_iter().map(|gpu| sorted[gpu].0).collect()
}

/// A link that only one of the two knows of does not count.
pub(super) fn score(one: &Gpu, other: &Gpu) -> u32 {
    let towards = |from: &Gpu, to: &Gpu| {
        let link = from.links.get(&to.uuid).copied().unwrap_or_default();
        let pci = match link.ancestor {
            Some(Ancestor::Board) => 60,
            Some(Ancestor::OneSwitch) => 50,
            Some(Ancestor::SeveralSwitches) => 40,
            Some(Ancestor::HostBridge) => 30,
            Some(Ancestor::NumaNode) => 20,
            Some(Ancestor::System) => 10,
            None => 0,
        };
        100 * link.nvlinks.min(MAX_NVLINKS) + pci
    };
    towards(one, other).min(towards(other, one))
}

/// The ways to split a set of GPUs into groups of `size` and one smaller remainder. A set is a bit
/// mask, and indexes the tables.
struct Splits {
    size: usize,
    /// The sum over a set's pairs.
    within: Vec<u32>,
    /// The sum over the groups of a set's best split, once it has been asked for.
    best: Vec<Option<u32>>,
}

impl Splits {
    fn new(pairs: &PairScores, size: usize) -> Self {
        let mut within = vec![0; 1 << pairs.len()];
        for set in 1..within.len() {
            let (first, others) = (set.trailing_zeros() as usize, set & (set - 1));
            within[set] =
                within[others] + members(others).map(|gpu| pairs[first][gpu]).sum::<u32>();
        }
        let best = vec![None; within.len()];
        Self { size, within, best }
    }

    /// The best group of the best split. Of equals, the one that leaves the closest GPUs behind,
    /// which is all that tells single GPUs apart; then the one with the lowest indices.
    fn best_group(mut self, required: &[usize]) -> Vec<usize> {
        let all = self.within.len() - 1;
        let required = required.iter().fold(0, |set, gpu| set | 1 << gpu);
        let mut best = (0, 0, 0, Reverse(usize::MAX));
        each_group(required, all ^ required, self.size, &mut |group| {
            let (own, left) = (self.within[group], self.within[all ^ group]);
            best = best.max((own + self.best_sum(all ^ group), own, left, Reverse(group)));
        });
        let (.., Reverse(group)) = best;
        members(group).collect()
    }

    fn best_sum(&mut self, set: usize) -> u32 {
        let count = set.count_ones() as usize;
        if count <= self.size {
            return self.within[set];
        }
        if let Some(known) = self.best[set] {
            return known;
        }
        // The first GPU is in some group or in the remainder, so no split is tried twice.
        let others = set & (set - 1);
        let mut best = 0;
        for size in [self.size, count % self.size] {
            each_group(set ^ others, others, size, &mut |group| {
                best = best.max(self.within[group] + self.best_sum(set ^ group));
            });
        }
        self.best[set] = Some(best);
        best
    }
}

fn members(set: usize) -> impl Iterator<Item = usize> {
    (0..MAX_EXACT_GPUS).filter(move |gpu| set >> gpu & 1 == 1)
}

/// Visits every set of `size` that is `group` and some of `spare`.
fn each_group(group: usize, mut spare: usize, size: usize, visit: &mut impl FnMut(usize)) {
    match size.checked_sub(group.count_ones() as usize) {
        None => {}
        Some(0) => visit(group),
        Some(lacking) => {
            while spare.count_ones() as usize >= lacking {
                let others = spare & (spare - 1);
                each_group(group | (spare ^ others), others, size, visit);
                spare = others;
            }
        }
    }
}

/// Grows a group from each seed, by the GPU that adds most, and takes the best of them.
fn best_grown(pairs: &PairScores, required: &[usize], size: usize) -> Vec<usize> {
    let grow = |seed: usize| {
        let mut first = required.iter().copied().chain([seed]);
        // What each GPU would add. `None` for those in the group.
        let mut gains = vec![Some(0); pairs.len()];
        let (mut group, mut sum) = (Vec::new(), 0);
        while group.len() < size {
            let closest = || (0..gains.len()).min_by_key(|&gpu| Reverse(gains[gpu]));
            let Some(next) = first.next().or_else(closest) else {
                break;
            };
            sum += u64::from(gains[next].take().unwrap_or(0));
            group.push(next);
            for (gain, score) in gains.iter_mut().zip(&pairs[next]) {
                *gain = gain.map(|gain: u32| gain + score);
            }
        }
        (sum, group)
    };
    let seeds = (0..pairs.len()).filter(|gpu| !required.contains(gpu));
    let groups = seeds.take(MAX_SEEDS).map(grow);
    let best = groups.min_by_key(|&(sum, _)| Reverse(sum));
    best.map(|(_, group)| group).unwrap_or_default()
}
