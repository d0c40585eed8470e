//! What users' objects may cost, each alone and all together.
//!
//! Objects draw on a budget oldest first, and each may take at most half of what is left. So a new
//! object never takes an older one's share, and heavy objects leave room for light ones.

use std::{collections::BTreeMap, fmt, ops::Add};

/// Roughly the memory that a label, a var or an element takes in addition to its text.
pub const ITEM_BYTES: usize = 64;

/// What an object takes of each resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub rules: usize,
    /// The bytes that it takes once it is compiled.
    pub memory: usize,
    /// The work of evaluating it on one node.
    pub steps: usize,
    /// The bytes of what it gives one node.
    pub output: usize,
}

/// One field of a [`Cost`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CostKind {
    Rules,
    Memory,
    Steps,
    Output,
}

impl Cost {
    pub const ZERO: Self = Self {
        rules: 0,
        memory: 0,
        steps: 0,
        output: 0,
    };

    fn combine(self, other: Self, combine: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            rules: combine(self.rules, other.rules),
            memory: combine(self.memory, other.memory),
            steps: combine(self.steps, other.steps),
            output: combine(self.output, other.output),
        }
    }

    /// The first resource of which this takes more than half of `available`, with that half.
    fn over_half_of(self, available: Self) -> Option<(CostKind, usize)> {
        let all = [
            (CostKind::Rules, self.rules, available.rules / 2),
            (CostKind::Memory, self.memory, available.memory / 2),
            (CostKind::Steps, self.steps, available.steps / 2),
            (CostKind::Output, self.output, available.output / 2),
        ];
        let over = all.into_iter().find(|(_, taken, half)| taken > half);
        over.map(|(kind, _, half)| (kind, half))
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, usize::saturating_add)
    }
}

/// What the objects of one kind may cost together. No kind can spend the budget of another.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub total: Cost,
    /// What the objects of one namespace may cost together.
    per_namespace: Cost,
}

impl Limits {
    /// For NodeFeatureRules, and for the rules of one worker.
    pub const RULES: Self = Self::undivided(Cost {
        rules: 10_000,
        memory: 48 << 20,
        steps: 20_000_000,
        output: 4 << 20,
    });

    /// For NodeFeatureGroups.
    pub const GROUPS: Self = Self {
        total: Cost {
            rules: 8_000,
            memory: 24 << 20,
            steps: 8_000_000,
            output: 4 << 20,
        },
        per_namespace: Cost {
            rules: 2_000,
            memory: 8 << 20,
            steps: 2_000_000,
            output: 1 << 20,
        },
    };

    const fn undivided(total: Cost) -> Self {
        Self {
            total,
            per_namespace: total,
        }
    }

    /// What an object may cost if there is no other.
    pub const fn for_one(self) -> Allowance {
        Allowance {
            whole: self.per_namespace,
            left: self.per_namespace,
        }
    }
}

/// Tracks what the objects so far have taken of some [`Limits`]. They must come oldest first.
#[derive(Clone, Debug)]
pub struct SharedBudget {
    limits: Limits,
    spent: Cost,
    spent_by_namespace: BTreeMap<String, Cost>,
}

impl SharedBudget {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            spent: Cost::ZERO,
            spent_by_namespace: BTreeMap::new(),
        }
    }

    /// What the next object may cost. `namespace` is empty for a cluster-scoped one.
    pub fn allowance(&self, namespace: &str) -> Allowance {
        let (whole, total) = (self.limits.per_namespace, self.limits.total);
        let spent = self.spent_by_namespace.get(namespace).copied();
        let in_namespace = whole.combine(spent.unwrap_or_default(), usize::saturating_sub);
        let in_all = total.combine(self.spent, usize::saturating_sub);
        Allowance {
            whole,
            left: in_namespace.combine(in_all, usize::min),
        }
    }

    /// Takes `cost` from the budget. An object that is refused takes nothing.
    pub fn spend(&mut self, namespace: &str, cost: Cost) -> Result<(), OverBudget> {
        self.allowance(namespace).check(cost)?;
        let in_namespace = self.spent_by_namespace.entry(namespace.into()).or_default();
        (*in_namespace, self.spent) = (*in_namespace + cost, self.spent + cost);
        Ok(())
    }
}

/// What one object may cost: half of what older objects have left.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    whole: Cost,
    left: Cost,
}

impl Allowance {
    pub fn check(&self, cost: Cost) -> Result<(), OverBudget> {
        if let Some((kind, limit)) = cost.over_half_of(self.whole) {
            return Err(OverBudget::Alone { kind, limit });
        }
        (cost.over_half_of(self.left)).map_or(Ok(()), |(kind, _)| Err(OverBudget::InSum(kind)))
    }
}

/// Why an object is refused. It names no node's figures, so that all nodes report the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverBudget {
    /// It would be refused even if there were no other object.
    Alone { kind: CostKind, limit: usize },
    /// Older objects leave too little for it.
    InSum(CostKind),
}

impl fmt::Display for OverBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the object is refused, because ")?;
        match *self {
            Self::Alone { kind, limit } => match kind {
                CostKind::Rules => write!(f, "it has more than {limit} rules"),
                CostKind::Memory => write!(f, "it compiles to more than {}", size(limit)),
                CostKind::Steps => write!(f, "it takes more than {limit} steps on a node"),
                CostKind::Output => write!(f, "it gives a node more than {}", size(limit)),
            },
            Self::InSum(kind) => {
                let what = match kind {
                    CostKind::Rules => "the number of rules",
                    CostKind::Memory => "compiled size",
                    CostKind::Steps => "steps on a node",
                    CostKind::Output => "output on a node",
                };
                write!(
                    f,
                    "other objects of its kind leave too little of the budget for {what}; shrink or delete some"
                )
            }
        }
    }
}

fn size(bytes: usize) -> String {
    match bytes >> 20 {
        0 => format!("{} KiB", bytes >> 10),
        mebibytes => format!("{mebibytes} MiB"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(rules: usize) -> Cost {
        Cost {
            rules,
            ..Cost::ZERO
        }
    }

    #[test]
    fn heavy_objects_leave_room_for_light_ones() {
        let mut budget = SharedBudget::new(Limits::RULES);
        let alone = OverBudget::Alone {
            kind: CostKind::Rules,
            limit: 5000,
        };
        assert_eq!(budget.spend("", rules(5001)), Err(alone));
        assert_eq!(budget.spend("", rules(5000)), Ok(()));
        let in_sum = Err(OverBudget::InSum(CostKind::Rules));
        assert_eq!(budget.spend("", rules(5000)), in_sum);
        assert_eq!(budget.spend("", rules(2500)), Ok(()));
        assert!((0..100).all(|_| budget.spend("", rules(14)).is_ok()));
    }

    #[test]
    fn one_namespace_cannot_spend_all_and_all_cannot_pass_the_total() {
        let mut budget = SharedBudget::new(Limits::GROUPS);
        let mut fill = |namespace: &str| {
            let admitted = (0..10_000).filter(|_| budget.spend(namespace, rules(1)).is_ok());
            admitted.count()
        };
        assert_eq!(
            ["a", "b", "c", "d", "e"].map(&mut fill),
            [1999, 1999, 1999, 1999, 3]
        );
    }
}
