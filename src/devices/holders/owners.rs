//! Decides when a GPU may move to other routes. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Assignment, Holder, PodRef, Route, Routes};
use crate::text::{escape, some_of};

/// How long after an allocation the kubelet is sure to list it.
const LISTING_DELAY: Duration = Duration::from_secs(1);
/// How long after a device has left its slice the scheduler's last claim for it may still arrive.
const SCHEDULING_DELAY: Duration = Duration::from_secs(2);

/// What is known of the GPUs' use at one moment.
#[derive(Clone, Copy)]
pub struct Usage<'a> {
    pub holders: &'a [Holder],
    /// Why there may be more holders.
    pub doubt: Option<&'a str>,
    /// If it is not, the wanted routes are only those of the default config.
    pub is_config_known: bool,
    /// When the kubelet was asked.
    pub read_at: Instant,
    /// The IDs of the DRA routes that are in a slice. `None` if any may be.
    pub published: Option<&'a BTreeSet<String>>,
}

/// Why a GPU cannot move yet. It reads as the end of "the change waits".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    Pods(BTreeSet<PodRef>),
    /// It has been allocated since the kubelet was last asked.
    NewAllocation,
    Published,
    UnknownHolders(String),
    UnknownConfig,
}

impl fmt::Display for Wait {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pods(pods) => write!(
                formatter,
                "for these pods to end: {}",
                escape(&some_of(pods.iter()))
            ),
            Self::NewAllocation => write!(formatter, "for the kubelet to list a new pod"),
            Self::Published => write!(formatter, "for it to leave the ResourceSlice"),
            Self::UnknownHolders(cause) => write!(formatter, "until its pods are known: {cause}"),
            Self::UnknownConfig => write!(formatter, "for the master to say which config applies"),
        }
    }
}

/// What allocations and moves both check, under one lock.
#[derive(Default)]
pub(super) struct OwnerState {
    /// The routes in force. Those of a GPU that waits give out nothing more.
    pub routes: Routes,
    pub waits: BTreeMap<String, Wait>,
    /// The latest time at which each GPU has been, or may yet be, given to a pod.
    pub allocated_at: BTreeMap<String, Instant>,
    /// The GPUs that are in a slice.
    published: BTreeSet<String>,
}

pub struct GpuOwners {
    pub(super) state: Arc<Mutex<OwnerState>>,
    /// The holders of the GPUs that wait.
    pub(super) waiting_holders: Vec<Holder>,
}

impl GpuOwners {
    /// `routes` were in force when the last worker ended.
    pub fn new(routes: Routes) -> Self {
        let state = OwnerState {
            routes,
            ..OwnerState::default()
        };
        Self {
            state: Arc::new(Mutex::new(state)),
            waiting_holders: Vec::new(),
        }
    }

    pub fn routes(&self) -> Routes {
        self.state.lock().routes.clone()
    }

    pub fn wait_of(&self, gpu: &str) -> Option<Wait> {
        self.state.lock().waits.get(gpu).cloned()
    }

    /// Whether a GPU that waits still needs its daemon.
    pub fn waits_for_daemon(&self) -> bool {
        let state = self.state.lock();
        with_daemon(&state.routes)
            .keys()
            .any(|&gpu| state.waits.contains_key(gpu))
    }

    /// Moves each GPU to its `wanted` routes, unless it must wait. Returns whether the offer must be
    /// made anew.
    pub fn update(&mut self, wanted: &Routes, usage: Usage) -> bool {
        let mut state = self.state.lock();
        state.set_published(usage.published);
        let waits = state.waits_for(wanted, usage);
        // A GPU that waits is listed even if it has no route, so that a record never looks unused.
        let kept = waits.keys().map(|gpu| {
            (
                gpu.clone(),
                state.routes.get(gpu).cloned().unwrap_or_default(),
            )
        });
        let routes: Routes = wanted.clone().into_iter().chain(kept).collect();
        let holders = usage.holders.iter();
        let waiting: Vec<_> = holders
            .filter(|it| waits.contains_key(&it.gpu))
            .cloned()
            .collect();

        let has_changed = routes != state.routes
            || !waits.keys().eq(state.waits.keys())
            || waiting != self.waiting_holders;
        (state.routes, state.waits, self.waiting_holders) = (routes, waits, waiting);
        has_changed
    }
}

impl OwnerState {
    fn set_published(&mut self, ids: Option<&BTreeSet<String>>) {
        let is_published =
            |route: &Route| route.is_dra && ids.is_none_or(|it| it.contains(&route.id));
        let gpus = self
            .routes
            .iter()
            .filter(|(_, routes)| routes.iter().any(is_published));
        let published: BTreeSet<_> = gpus.map(|(gpu, _)| gpu.clone()).collect();
        for gpu in self.published.difference(&published) {
            self.allocated_at
                .insert(gpu.clone(), Instant::now() + SCHEDULING_DELAY);
        }
        self.published = published;
    }

    fn waits_for(&self, wanted: &Routes, usage: Usage) -> BTreeMap<String, Wait> {
        let Usage {
            holders: known,
            doubt,
            read_at,
            ..
        } = usage;
        // Why the GPUs may be in use, if one of their holders is of the given kind.
        let wait = |gpus: &[&str], is_losing_route: bool, conflicts: &dyn Fn(&Holder) -> bool| {
            let in_the_way = known
                .iter()
                .filter(|it| gpus.contains(&it.gpu.as_str()) && conflicts(it));
            let pods: BTreeSet<_> = in_the_way.map(|it| it.assignment.pod.clone()).collect();
            let is_unlisted = |gpu: &&str| {
                self.allocated_at
                    .get(*gpu)
                    .is_some_and(|&at| at + LISTING_DELAY > read_at)
            };
            match doubt {
                _ if !pods.is_empty() => Some(Wait::Pods(pods)),
                _ if !is_losing_route => None,
                Some(cause) => Some(Wait::UnknownHolders(cause.into())),
                None if !usage.is_config_known => Some(Wait::UnknownConfig),
                None if gpus.iter().any(|&gpu| self.published.contains(gpu)) => {
                    Some(Wait::Published)
                }
                None => gpus.iter().any(is_unlisted).then_some(Wait::NewAllocation),
            }
        };

        let mut waits = BTreeMap::new();
        let gpus = self.routes.keys().chain(known.iter().map(|it| &it.gpu));
        for gpu in gpus.collect::<BTreeSet<_>>() {
            let [before, after] =
                [&self.routes, wanted].map(|it| it.get(gpu).map_or(&[][..], Vec::as_slice));
            let conflicts = |holder: &Holder| {
                let (old, new) = (
                    covering(before, &holder.assignment),
                    covering(after, &holder.assignment),
                );
                // A GPU that was not offered and still is not has nothing to wait for.
                (new.is_none() || old.is_some_and(|old| Some(old) != new))
                    && !(before.is_empty() && after.is_empty())
            };
            let is_losing_route = before.iter().any(|route| !after.contains(route));
            waits.extend(wait(&[gpu], is_losing_route, &conflicts).map(|it| (gpu.clone(), it)));
        }
        for (gpu, routes) in wanted
            .iter()
            .filter(|(gpu, _)| self.routes.get(*gpu).is_none_or(Vec::is_empty))
        {
            // A kubelet that stops answering does not end a wait for its pods. And unlike the
            // kubelet, the scheduler would allocate a device that a plugin's pod has.
            let for_dra = routes
                .iter()
                .any(|it| it.is_dra)
                .then(|| Wait::UnknownHolders(doubt.unwrap_or_default().into()));
            if let Some(wait) = self
                .waits
                .get(gpu)
                .cloned()
                .or(for_dra)
                .filter(|_| doubt.is_some())
            {
                waits.entry(gpu.clone()).or_insert(wait);
            }
        }

        // The GPUs of daemons move together.
        let [before, after] = [&self.routes, wanted].map(with_daemon);
        if before != after {
            let served: Vec<_> = before.keys().copied().collect();
            let group: Vec<_> = served.iter().chain(after.keys()).copied().collect();
            let of_a_member = || group.iter().find_map(|&gpu| waits.get(gpu).cloned());
            if let Some(wait) = wait(&served, !served.is_empty(), &|_| true).or_else(of_a_member) {
                for gpu in group {
                    waits.entry(gpu.into()).or_insert_with(|| wait.clone());
                }
            }
        }
        waits
    }
}

fn covering<'a>(routes: &'a [Route], assignment: &Assignment) -> Option<&'a Route> {
    routes
        .iter()
        .find(|route| route.covers(&assignment.resource, &assignment.id))
}

/// The route of each GPU that a daemon serves.
fn with_daemon(routes: &Routes) -> BTreeMap<&str, &Route> {
    let served = routes
        .iter()
        .filter_map(|(gpu, routes)| Some((gpu.as_str(), routes.iter().find(|it| it.has_daemon)?)));
    served.collect()
}
