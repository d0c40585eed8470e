//! Counts what compiling an object, or evaluating a rule, has cost, and stops it at its limit.

use std::cell::Cell;

use crate::{
    gocompat::template::LargeRenderLock,
    rules::budget::{Allowance, Cost, ITEM_BYTES, Limits},
};

/// The most elements that one render of a template may be given. Each takes over a kilobyte.
const MAX_MATCHED: usize = 30_000;
/// With more elements than this, a render takes the [`LargeRenderLock`].
const MANY_MATCHED: usize = 3_000;
/// The cost of copying one element for a template.
const STEPS_PER_MATCHED: usize = 16;

/// The work has cost more than it may, and its result must be discarded.
#[derive(Clone, Copy, Debug)]
pub struct Exhausted;

/// Adds up costs. Once their sum has passed the allowance, every charge fails.
pub struct Meter {
    allowance: Allowance,
    cost: Cell<Cost>,
    /// How many elements have been copied for the next render.
    matched: Cell<usize>,
    large: LargeRenderLock,
}

impl Meter {
    pub fn new(allowance: Allowance) -> Self {
        Self {
            allowance,
            cost: Cell::default(),
            matched: Cell::default(),
            large: LargeRenderLock::default(),
        }
    }

    /// A meter for one rule on one node. Its allowance is the most that any object has, whatever is
    /// left, so that the rule's result and cost depend only on the rule and the node.
    pub fn for_rule() -> Self {
        Self::new(Limits::RULES.for_one())
    }

    pub fn cost(&self) -> Cost {
        self.cost.get()
    }

    pub fn charge(&self, cost: Cost) -> Result<(), Exhausted> {
        self.cost.set(self.cost() + cost);
        self.allowance.check(self.cost()).map_err(|_| Exhausted)
    }

    pub fn work(&self, steps: usize) -> Result<(), Exhausted> {
        self.charge(Cost {
            steps,
            ..Cost::ZERO
        })
    }

    pub fn allocate(&self, memory: usize) -> Result<(), Exhausted> {
        self.charge(Cost {
            memory,
            ..Cost::ZERO
        })
    }

    /// Charges for one item of output.
    pub fn give(&self, key: &str, value: &str) -> Result<(), Exhausted> {
        self.charge(Cost {
            steps: 1,
            output: ITEM_BYTES + key.len() + value.len(),
            ..Cost::ZERO
        })
    }

    /// Charges for copying an element with these attributes for a template. A large one counts as
    /// several. Too many for one render use up all steps.
    pub fn copy_matched<'a>(
        &self,
        attributes: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<(), Exhausted> {
        let sizes = attributes.into_iter();
        let bytes: usize = (sizes.map(|(name, it)| ITEM_BYTES + name.len() + it.len())).sum();
        let count = 1 + bytes / 512;
        self.matched.set(self.matched.get() + count);
        if self.matched.get() > MAX_MATCHED {
            return self.work(usize::MAX);
        }
        if self.matched.get() > MANY_MATCHED {
            self.large.acquire();
        }
        self.work(count * STEPS_PER_MATCHED)
    }

    /// Notes that the elements which were copied so far have been dropped.
    pub fn drop_matched(&self) {
        self.matched.set(0);
    }
}
