//! What is known about a machine: named sets of features, and the labels that its worker asks for.

pub mod key_pattern;
mod label_hold;
mod name_set;
pub mod names;
pub mod origins;
mod packed;
mod spec;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use label_hold::LabelHold;
pub use name_set::NameSet;
pub use origins::{ClaimOutcome, Origin, OriginKind, Rejection};
pub use packed::Packed;
pub use spec::FeaturesSpec;

use crate::interner::Interner;

/// The set of the GPUs that NVML reports. A worker that has this set gives all of GFD's labels
/// itself, so anything that GFD has left behind is ignored.
pub const GPU_FEATURE_SET: &str = "nvidia.gpu";
pub const RDMA_FEATURE_SET: &str = "rdma.port";
/// The Node's labels that are not nodemark's. The master adds this set.
pub const NODE_LABEL_SET: &str = "node.label";

/// The worker's sources, as `core.featureSources` and `core.labelSources` name them. Device
/// providers are not among them.
pub const SOURCE_NAMES: [&str; 11] = [
    "cpu", "custom", "fake", "kernel", "local", "memory", "network", "pci", "storage", "system",
    "usb",
];

/// The sets that nodemark itself can give a node, in order. Most machines lack some.
pub const BUILT_IN_SETS: [&str; 38] = [
    "cpu.coprocessor",
    "cpu.cpuid",
    "cpu.cstate",
    "cpu.info",
    "cpu.model",
    "cpu.pstate",
    "cpu.rdt",
    "cpu.security",
    "cpu.sst",
    "cpu.topology",
    "fake.attribute",
    "fake.flag",
    "fake.instance",
    "kernel.config",
    "kernel.enabledmodule",
    "kernel.kvm",
    "kernel.loadedmodule",
    "kernel.selinux",
    "kernel.version",
    "local.feature",
    "local.label",
    "memory.hugepages",
    "memory.info",
    "memory.numa",
    "memory.nv",
    "memory.swap",
    "network.device",
    "network.virtual",
    NODE_LABEL_SET,
    GPU_FEATURE_SET,
    "pci.device",
    RDMA_FEATURE_SET,
    "rule.matched",
    "storage.block",
    "system.dmiid",
    "system.name",
    "system.osrelease",
    "usb.device",
];

/// Names and their values, in name order.
pub type Attributes = BTreeMap<String, String>;

/// One set, such as `pci.device`. A set may be of several kinds at once: `cpu.cpuid` has flags and
/// attributes. Rules distinguish a kind that is missing (`None`) from one that is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FeatureSet {
    pub flags: Option<Arc<NameSet>>,
    pub attributes: Option<Packed>,
    pub instances: Option<Vec<Packed>>,
}

impl FeatureSet {
    pub fn of_flags(flags: BTreeSet<String>) -> Self {
        Self {
            flags: Some(Arc::new(flags.into_iter().collect())),
            ..Self::default()
        }
    }

    pub fn of_attributes(attributes: Attributes) -> Self {
        Self {
            attributes: Some(attributes.into()),
            ..Self::default()
        }
    }

    pub fn of_instances(instances: Vec<Attributes>) -> Self {
        Self {
            instances: Some(instances.into_iter().map(Packed::from).collect()),
            ..Self::default()
        }
    }

    /// The names of its flags, in order.
    pub fn flag_names(&self) -> impl Iterator<Item = &str> {
        self.flags.iter().flat_map(|flags| flags.iter())
    }

    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.as_ref()?.get(name)
    }

    /// How many flags, attributes, instances and attributes of instances it has.
    pub fn element_count(&self) -> usize {
        let instances = self.instances.iter().flatten();
        self.flags.as_deref().map_or(0, NameSet::len)
            + self.attributes.as_ref().map_or(0, Packed::len)
            + instances.map(|it| 1 + it.len()).sum::<usize>()
    }

    /// The length of all its names and values together.
    pub fn text_bytes(&self) -> usize {
        let maps = self
            .attributes
            .iter()
            .chain(self.instances.iter().flatten());
        let pairs = maps.flat_map(Packed::iter);
        let flags = self.flag_names().map(str::len);
        (flags.chain(pairs.map(|(name, value)| name.len() + value.len()))).sum()
    }

    /// About how much memory it takes in the master's pool of sets.
    pub fn heap_bytes(&self) -> usize {
        /// The set itself, its entries in the pool, and the overhead of its allocations.
        const FIXED_BYTES: usize = 512;
        let flags = self.flags.iter().map(|flags| flags.heap_bytes());
        let maps = (self.attributes.iter()).chain(self.instances.iter().flatten());
        let maps = maps.map(|map| size_of::<Packed>() + map.heap_bytes());
        FIXED_BYTES + flags.chain(maps).sum::<usize>()
    }

    /// Replaces the names of its flags and of each of its maps by the copy in `shared`.
    pub fn share_names(&mut self, shared: &Interner<NameSet>) {
        let maps = (self.attributes.iter_mut()).chain(self.instances.iter_mut().flatten());
        for names in maps.map(|map| &mut map.names).chain(&mut self.flags) {
            *names = shared.intern(names.clone());
        }
    }

    fn merge(&mut self, later: &Self) {
        if later.flags.is_some() {
            let both = self.flag_names().chain(later.flag_names());
            self.flags = Some(Arc::new(both.collect()));
        }
        if let Some(attributes) = &later.attributes {
            self.attributes = Some(self.attributes.take().unwrap_or_default().and(attributes));
        }
        if let Some(instances) = &later.instances {
            self.instances
                .get_or_insert_default()
                .extend(instances.clone());
        }
    }
}

/// About how much memory `key` takes in a B-tree, whose nodes may be half empty.
pub fn tree_entry_bytes(key: &str) -> usize {
    2 * size_of::<String>() + key.len()
}

/// The result of reading one set on a machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SetState {
    /// Shared, because thousands of nodes have the same kernel config and CPU flags.
    Found(Arc<FeatureSet>),
    /// The machine does not have the set, so labels that depend on it are removed.
    Absent,
    /// The set could not be read, for this reason. Labels that depend on it are held.
    Unknown(String),
}

impl From<FeatureSet> for SetState {
    fn from(set: FeatureSet) -> Self {
        Self::Found(Arc::new(set))
    }
}

/// All sets of one machine, sorted by name. A set that is not listed is absent. A clone is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Features(Arc<Vec<(SetName, SetState)>>);

/// That of a built-in set is borrowed from [`BUILT_IN_SETS`], so that it takes no memory.
type SetName = Cow<'static, str>;

fn set_name(name: String) -> SetName {
    (BUILT_IN_SETS.binary_search(&&*name)).map_or(name.into(), |at| BUILT_IN_SETS[at].into())
}

impl Features {
    /// Features in which each of these sets is unknown, for this `reason`.
    pub fn all_unknown<'a>(names: impl IntoIterator<Item = &'a str>, reason: &str) -> Self {
        let unknown = |name: &str| (name.into(), SetState::Unknown(reason.into()));
        names.into_iter().map(unknown).collect()
    }

    pub fn insert(&mut self, name: impl Into<String>, state: impl Into<SetState>) {
        let name = name.into();
        let (position, sets) = (self.position(&name), Arc::make_mut(&mut self.0));
        match position {
            Ok(at) => sets[at].1 = state.into(),
            Err(at) => sets.insert(at, (set_name(name), state.into())),
        }
    }

    pub fn state_of(&self, name: &str) -> &SetState {
        (self.position(name)).map_or(&SetState::Absent, |at| &self.0[at].1)
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(other, _)| (**other).cmp(name))
    }

    /// The set, if it was found.
    pub fn get(&self, name: &str) -> Option<&FeatureSet> {
        match self.state_of(name) {
            SetState::Found(set) => Some(set),
            SetState::Absent | SetState::Unknown(_) => None,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &SetState)> {
        self.0.iter().map(|(name, state)| (&**name, state))
    }

    /// Merges in the features of a later contributor: flags are united, its attributes override
    /// ours, and its instances are appended. If either side could not read a set, the merged set is
    /// unknown, because part of it is missing.
    pub fn merge(&mut self, later: &Self) {
        if self.0.is_empty() {
            self.0.clone_from(&later.0);
            return;
        }
        let mut merged = BTreeMap::from_iter(Arc::unwrap_or_clone(std::mem::take(&mut self.0)));
        for (name, theirs) in later.0.iter() {
            match (
                merged.entry(name.clone()).or_insert(SetState::Absent),
                theirs,
            ) {
                // The master adds this set last, and nobody else has a say in it.
                (ours, _) if &**name == NODE_LABEL_SET => *ours = theirs.clone(),
                (SetState::Unknown(_), _) | (_, SetState::Absent) => {}
                (SetState::Found(ours), SetState::Found(theirs)) => {
                    Arc::make_mut(ours).merge(theirs);
                }
                (ours, _) => *ours = theirs.clone(),
            }
        }
        self.0 = Arc::new(merged.into_iter().collect());
    }

    /// The sets that could not be read, each with the reason.
    pub fn unknown(&self) -> impl Iterator<Item = (&str, &str)> {
        self.iter().filter_map(|(name, state)| match state {
            SetState::Unknown(reason) => Some((name, reason.as_str())),
            SetState::Found(_) | SetState::Absent => None,
        })
    }
}

impl FromIterator<(String, SetState)> for Features {
    fn from_iter<I: IntoIterator<Item = (String, SetState)>>(sets: I) -> Self {
        let sorted = BTreeMap::from_iter(sets).into_iter();
        Self(Arc::new(
            sorted.map(|(name, set)| (set_name(name), set)).collect(),
        ))
    }
}

/// Everything that a worker reports about its node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub features: Features,
    /// Built-in labels carry their namespace; users' labels are as written.
    pub labels: Attributes,
    /// Where the labels are from, as [`origins::pack`] gives it.
    pub origins: Option<Arc<FeatureSet>>,
    pub holds: Vec<LabelHold>,
    /// What an admin should know: a source that is served from its last good value, a line that
    /// was skipped, a config edit that was refused.
    pub warnings: Vec<String>,
}
