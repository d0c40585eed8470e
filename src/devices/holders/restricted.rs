//! Resources that give out no GPU while it waits to move to other routes.
//!
//! Such a GPU stays listed under its old IDs, as unhealthy. So running pods keep it, the capacity
//! stays, and no new pod can prolong the wait.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Holder, Routes,
    owners::{GpuOwners, OwnerState},
};
use crate::devices::{
    cordons::{GpuResource, GpuResources},
    resource::{Device, Grant, Resource},
};

struct RestrictedResource {
    name: String,
    /// `None` if only GPUs that wait have this resource.
    inner: Option<Arc<dyn GpuResource>>,
    devices: Vec<Device>,
    /// For each of `devices` that does not wait, its index in `inner`. Those come first.
    inner_indexes: Vec<usize>,
    /// The routes that were in force when this was made.
    routes: Arc<Routes>,
    state: Arc<Mutex<OwnerState>>,
}

impl GpuOwners {
    /// Makes `resources`, which have the wanted routes, into what may be offered now.
    pub fn restrict(&self, resources: GpuResources) -> GpuResources {
        apply(resources, &self.state, &self.waiting_holders)
    }
}

fn apply(
    mut resources: GpuResources,
    shared: &Arc<Mutex<OwnerState>>,
    waiting: &[Holder],
) -> GpuResources {
    let state = shared.lock();
    let mut draining = BTreeMap::<_, BTreeSet<_>>::new();
    for route in state
        .waits
        .keys()
        .filter_map(|gpu| state.routes.get(gpu))
        .flatten()
        .filter(|route| !route.is_dra)
    {
        draining
            .entry(route.resource.clone())
            .or_default()
            .extend(route.ids());
    }
    // A pod can hold an ID that another plugin gave out, for which there is no route.
    for Holder { assignment, .. } in waiting
        .iter()
        .filter(|it| resources.contains_key(&it.assignment.resource))
    {
        draining
            .entry(assignment.resource.clone())
            .or_default()
            .insert(assignment.id.clone());
    }

    let routes = Arc::new(state.routes.clone());
    let names: BTreeSet<_> = resources.keys().chain(draining.keys()).cloned().collect();
    let restrict = |name: String| {
        let inner = resources.remove(&name);
        let (mut inner_indexes, mut devices) = (Vec::new(), Vec::new());
        if let Some(inner) = &inner {
            let is_free = |(index, _): &(usize, _)| {
                inner
                    .gpu_of(*index)
                    .is_none_or(|gpu| !state.waits.contains_key(gpu))
            };
            (inner_indexes, devices) = inner
                .devices()
                .iter()
                .cloned()
                .enumerate()
                .filter(is_free)
                .unzip();
        }
        let ids = draining.remove(&name).into_iter().flatten();
        devices.extend(ids.map(|id| Device {
            id,
            healthy: false,
            numa_node: None,
        }));
        let resource = RestrictedResource {
            name: name.clone(),
            inner,
            devices,
            inner_indexes,
            routes: routes.clone(),
            state: shared.clone(),
        };
        (!resource.devices.is_empty()).then(|| (name, Arc::new(resource) as Arc<dyn GpuResource>))
    };
    names.into_iter().filter_map(restrict).collect()
}

impl GpuResource for RestrictedResource {
    fn gpu_of(&self, index: usize) -> Option<&str> {
        self.inner.as_ref()?.gpu_of(*self.inner_indexes.get(index)?)
    }
}

impl Resource for RestrictedResource {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn draining(&self) -> u32 {
        (self.devices.len() - self.inner_indexes.len())
            .try_into()
            .unwrap_or(u32::MAX)
    }

    /// The kubelet may act on a list that is out of date, so the routes are checked once more.
    fn allocate(&self, ids: &[String]) -> Result<Grant, String> {
        let mut state = self.state.lock();
        for (gpu, routes) in &*self.routes {
            let used = routes
                .iter()
                .filter(|route| ids.iter().any(|id| route.covers(&self.name, id)));
            for route in used {
                if state.waits.contains_key(gpu)
                    || !state.routes.get(gpu).is_some_and(|it| it.contains(route))
                {
                    return Err(format!("{gpu} is no longer offered in this way"));
                }
                state.allocated_at.insert(gpu.clone(), Instant::now());
            }
        }
        drop(state);
        self.inner
            .as_ref()
            .ok_or("its GPUs are no longer offered in this way")?
            .allocate(ids)
    }

    fn prefer(&self, available: &[String], required: &[String], size: usize) -> Vec<String> {
        (self.inner.as_ref()).map_or_else(
            || required.to_vec(),
            |inner| inner.prefer(available, required, size),
        )
    }
}
