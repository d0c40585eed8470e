//! Serves a changing set of resources to the kubelet, each on a socket and in a task of its own.
//!
//! - A resource is served before it is registered, and registered again whenever the kubelet may
//!   have lost it. Nothing that the kubelet does ends the server or makes it spin.
//! - A resource that goes is given an empty list, so it drops to 0 at once.
//! - Two workers may overlap: they share no socket, and the one that stays ends up registered.

mod endpoint;
mod lifecycle;
mod metrics;
mod plugin;
mod requests;
mod service;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, future::OptionFuture, stream};
use tokio::{
    sync::watch,
    task::{self, JoinSet},
    time::sleep,
};
use tracing::warn;

use self::plugin::Plugin;
use super::resource::{Offer, Resource, Resources};
use super::sockets::{SocketDir, Sockets};
use crate::{
    features::names,
    files::watch::FileWatch,
    text::{escape, shorten},
};

pub use self::metrics::PluginMetrics;

/// How soon a folder that could not be read is tried again, if nothing in it changes.
pub const REREAD: Duration = Duration::from_secs(1);

/// The most resources that are served. Each takes two file descriptors.
const MAX_RESOURCES: usize = 256;

/// Serves what is on offer until dropped, which removes the sockets.
pub async fn run(socket_dir: PathBuf, offers: Vec<Offer>, metrics: PluginMetrics) {
    let folder = SocketDir(socket_dir);
    let mut watch = FileWatch::new([folder.0.clone()]);
    folder.remove_dead_sockets().await;
    let mut changes = stream::select_all(offers.iter().cloned().map(|offer| {
        let changed = async |mut offer: Offer| offer.changed().await.ok().map(|()| ((), offer));
        Box::pin(stream::unfold(offer, changed))
    }));
    let mut server = PluginServer {
        folder,
        metrics,
        sockets: watch::Sender::default(),
        running: BTreeMap::new(),
        tasks: JoinSet::new(),
        left_out: BTreeSet::new(),
    };
    let mut is_read = server.update_sockets();
    server.follow(&offers);
    loop {
        tokio::select! {
            _ = watch.changed() => is_read = server.update_sockets(),
            Some(()) = OptionFuture::from((!is_read).then(|| sleep(REREAD))) => is_read = server.update_sockets(),
            Some(()) = changes.next() => server.follow(&offers),
            Some(ended) = server.tasks.join_next_with_id() => {
                server.forget(ended.map_or_else(|error| error.id(), |(task, ())| task));
                server.follow(&offers);
            }
        }
    }
}

/// Why the kubelet would refuse a resource's name.
pub fn check_name(name: &str) -> Result<(), String> {
    if !name.contains('/') || name.contains("kubernetes.io/") || name.starts_with("requests.") {
        return Err(
            "it needs a domain, outside kubernetes.io and not starting with requests.".into(),
        );
    }
    // A quota must be able to name it.
    names::check_key(name)
        .and_then(|()| names::check_key(&format!("requests.{name}")))
        .map_err(|error| error.to_string())
}

struct PluginServer {
    folder: SocketDir,
    metrics: PluginMetrics,
    sockets: watch::Sender<Sockets>,
    running: BTreeMap<String, RunningPlugin>,
    tasks: JoinSet<()>,
    /// The resources that could not be served, and for which a warning has been logged.
    left_out: BTreeSet<String>,
}

struct RunningPlugin {
    task: task::Id,
    /// The resource, or `None` once it is withdrawn. If it is offered again while its task is
    /// ending, the new task starts only afterwards, so that the old task's empty list cannot arrive
    /// last.
    current: watch::Sender<Option<Arc<dyn Resource>>>,
}

impl PluginServer {
    /// Returns false if the folder cannot be read. Each resource that cannot listen there logs the
    /// cause.
    fn update_sockets(&self) -> bool {
        let sockets = self.folder.sockets();
        // Even an equal set wakes the plugins: a socket may have come and gone in between.
        sockets.map(|it| self.sockets.send_replace(it)).is_ok()
    }

    /// Starts, updates and withdraws resources to match `offers`. An earlier offer wins a name.
    fn follow(&mut self, offers: &[Offer]) {
        let mut offered: Resources = (offers.iter().rev())
            .flat_map(|offer| offer.borrow().clone())
            .collect();
        for (name, running) in &self.running {
            let new = offered.remove(name);
            running.current.send_if_modified(|old| {
                let is_same =
                    matches!((&*old, &new), (Some(old), Some(new)) if Arc::ptr_eq(old, new));
                *old = new;
                !is_same
            });
        }
        let warned = std::mem::take(&mut self.left_out);
        for (name, resource) in offered {
            if let Err(cause) = self.start(&name, resource) {
                if !warned.contains(&name) {
                    let resource = escape(&shorten(&name, 320));
                    warn!(resource, cause, "cannot offer a resource");
                }
                self.left_out.insert(name);
            }
        }
    }

    fn start(&mut self, name: &str, resource: Arc<dyn Resource>) -> Result<(), String> {
        check_name(name)?;
        if self.running.len() >= MAX_RESOURCES {
            return Err(format!("there are {MAX_RESOURCES} already"));
        }
        let (current, receiver) = watch::channel(Some(resource));
        let series = self.metrics.add(name);
        let plugin = Plugin::new(name.into(), receiver, self.folder.clone(), series);
        let task = self.tasks.spawn(plugin.run(self.sockets.subscribe())).id();
        self.running
            .insert(name.into(), RunningPlugin { task, current });
        Ok(())
    }

    fn forget(&mut self, task: task::Id) {
        for (name, _) in self.running.extract_if(.., |_, it| it.task == task) {
            self.metrics.remove(&name);
        }
    }
}
