//! Decides when a GPU may move to other routes. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Assignment, Holder, PodRef, Route, Routes, restricted};
use crate::{
    devices::cordons::GpuResources,
    text::{escape, some_of},
};

/// How long after an allocation the kubelet is sure to list it.
const LISTING_DELAY: Duration = Duration::from_secs(1);

/// Why a GPU cannot move yet. It reads as the end of "the change waits".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    Pods(BTreeSet<PodRef>),
    /// It has been allocated since the kubelet was last asked.
    NewAllocation,
    UnknownHolders(String),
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
            Self::UnknownHolders(cause) => write!(formatter, "until its pods are known: {cause}"),
        }
    }
}

/// What allocations and moves both check, under one lock.
#[derive(Default)]
pub(super) struct OwnerState {
    /// The routes in force. Those of a GPU that waits give out nothing more.
    pub routes: Routes,
    pub waits: BTreeMap<String, Wait>,
    pub allocated_at: BTreeMap<String, Instant>,
}

pub struct GpuOwners {
    state: Arc<Mutex<OwnerState>>,
    /// The holders of the GPUs that wait.
    waiting_holders: Vec<Holder>,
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

    /// Moves each GPU to its `wanted` routes, unless it must wait. `holders` is what the kubelet
    /// said at `read_at`, or why that is unknown. Returns whether the offer must be made anew.
    pub fn update(
        &mut self,
        wanted: &Routes,
        holders: Result<&[Holder], &str>,
        read_at: Instant,
    ) -> bool {
        let mut state = self.state.lock();
        let waits = state.waits_for(wanted, holders, read_at);
        let mut routes = wanted.clone();
        routes.retain(|gpu, _| !waits.contains_key(gpu));
        let kept = state
            .routes
            .iter()
            .filter(|(gpu, _)| waits.contains_key(*gpu));
        routes.extend(kept.map(|(gpu, routes)| (gpu.clone(), routes.clone())));
        let holders = holders.unwrap_or_default().iter();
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

    /// Makes `resources`, which have the wanted routes, into what may be offered now.
    pub fn restrict(&self, resources: GpuResources) -> GpuResources {
        restricted::apply(resources, &self.state, &self.waiting_holders)
    }
}

impl OwnerState {
    fn waits_for(
        &self,
        wanted: &Routes,
        holders: Result<&[Holder], &str>,
        read_at: Instant,
    ) -> BTreeMap<String, Wait> {
        let known = holders.unwrap_or_default();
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
            match holders {
                _ if !pods.is_empty() => Some(Wait::Pods(pods)),
                _ if !is_losing_route => None,
                Err(cause) => Some(Wait::UnknownHolders(cause.into())),
                Ok(_) => gpus.iter().any(is_unlisted).then_some(Wait::NewAllocation),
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
        for gpu in wanted.keys().filter(|gpu| {
            holders.is_err() && self.waits.contains_key(*gpu) && !self.routes.contains_key(*gpu)
        }) {
            // A kubelet that stops answering does not end a wait for its pods.
            waits
                .entry(gpu.clone())
                .or_insert_with(|| self.waits[gpu].clone());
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
